//! Today's `openapi.json` describes all that the one of 0.1.0 did.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::run;

/// The commit of 0.1.0, which `scripts/setup` builds as well.
const RELEASED_COMMIT: &str = "513d360";

/// Adds a line to `facts` for each route, parameter, response, media type, property, type and enum
/// value under `value`.
///
/// References are followed, and the branches of `oneOf`, `anyOf` and `allOf` are merged. So a schema
/// may be renamed or moved, as long as the JSON that it describes stays the same.
fn collect_facts(document: &Value, value: &Value, at: &str, facts: &mut BTreeSet<String>) {
    let Some(fields) = value.as_object() else { return };
    for (key, field) in fields {
        let items = field.as_array().map_or(std::slice::from_ref(field), Vec::as_slice);
        match key.as_str() {
            "$ref" => collect_facts(document, resolve(document, value), at, facts),
            "oneOf" | "anyOf" | "allOf" => {
                items.iter().for_each(|branch| collect_facts(document, branch, at, facts));
            }
            "enum" | "const" => facts.extend(items.iter().map(|item| format!("{at} = {item}"))),
            "type" | "operationId" => {
                facts.extend(items.iter().map(|item| format!("{at} {key} {item}")));
            }
            "parameters" => {
                for parameter in items.iter().map(|item| resolve(document, item)) {
                    let at = format!("{at} {} {}", parameter["in"], parameter["name"]);
                    collect_facts(document, parameter, &at, facts);
                    facts.insert(at);
                }
            }
            // The keys of this object are the API's own names, which may look like keywords.
            "properties" => {
                for (name, schema) in field.as_object().unwrap() {
                    collect_facts(document, schema, &format!("{at}.{name}"), facts);
                    facts.insert(format!("{at}.{name}"));
                }
            }
            _ if field.is_object() => {
                collect_facts(document, field, &format!("{at} {key}"), facts);
                facts.insert(format!("{at} {key}"));
            }
            _ => {}
        }
    }
}

/// Returns what `value` refers to, or `value` itself if it is no reference.
fn resolve<'a>(document: &'a Value, value: &'a Value) -> &'a Value {
    value["$ref"].as_str().map_or(value, |target| document.pointer(&target[1..]).expect(target))
}

fn facts_of(text: &str) -> BTreeSet<String> {
    let (document, mut facts): (Value, _) = (serde_json::from_str(text).unwrap(), BTreeSet::new());
    collect_facts(&document, &document["paths"], "", &mut facts);
    facts
}

#[test]
fn the_openapi_file_has_lost_no_route_parameter_property_or_response() {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let object = format!("{RELEASED_COMMIT}:docs/openapi.json");
    let released =
        facts_of(&run(Command::new("git").current_dir(&checkout).arg("show").arg(object)));
    let today = facts_of(&fs::read_to_string(checkout.join("docs/openapi.json")).unwrap());
    let sample = " /v1/vms post responses 4XX content application/json schema.error.code";
    assert!(released.contains(sample), "the walk does not reach the errors");
    let lost: Vec<_> = released.difference(&today).collect();
    assert!(lost.is_empty(), "openapi.json has lost {lost:#?}");
}
