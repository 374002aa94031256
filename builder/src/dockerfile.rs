//! What the host must know of a Dockerfile: which images it uses, and on which line each step begins.
//! Buildah interprets it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::LazyLock;

use parse_dockerfile::{Flag, Instruction, Stage};
use regex::{Captures, Regex};

use crate::{Error, Result};

/// A VM has 11 added disks, and the cache is one.
const MAX_BASES: usize = 10;
/// The arguments that every build has.
const PLATFORM: [(&str, &str); 3] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64")];

static DECLARATION: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"(\w+)(?:=(?:"([^"]*)"|'([^']*)'|(\S*)))?"#));
static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^}]*))?\})"));
static MOUNT_SOURCE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"\bfrom=([^,"'\s]+)"#));

pub(crate) fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is a constant")
}

/// A Dockerfile, with its arguments and its target stage.
pub struct Dockerfile {
    text: String,
    pub(crate) arguments: BTreeMap<String, String>,
    pub(crate) target: Option<String>,
    /// The distinct images that the target needs.
    bases: Vec<String>,
    /// Where the text names an image, with that image's position in `bases`. They are in order.
    references: Vec<(Range<usize>, usize)>,
    /// For each stage, the offset of its `FROM` and of each instruction.
    steps: Vec<Vec<usize>>,
}

impl Dockerfile {
    pub fn parse(
        text: &str,
        arguments: BTreeMap<String, String>,
        target: Option<String>,
    ) -> Result<Self> {
        // A shell would take a carriage return in a heredoc for a part of the command.
        let text = text.replace("\r\n", "\n");
        let parsed = parse_dockerfile::parse(&text)
            .map_err(|error| Error::Invalid(format!("the Dockerfile is not valid: {error}")))?;
        let stages = Vec::from_iter(parsed.stages());
        let globals = global_arguments(&parsed, &arguments);
        let find_stage = |name: &str, before: usize| {
            let is_named = |stage: &Stage| {
                stage.from.as_.as_ref().is_some_and(|(_, own)| own.value.eq_ignore_ascii_case(name))
            };
            let numbered = || name.parse().ok().filter(|&number| number < before);
            stages[..before].iter().position(is_named).or_else(numbered)
        };
        let last = match &target {
            Some(name) => find_stage(name, stages.len())
                .ok_or_else(|| Error::Invalid(format!("the Dockerfile has no stage {name:?}")))?,
            None => stages.len() - 1,
        };
        // A stage uses only earlier ones, so one pass from the target finds all that it needs.
        let (mut needed, mut named) = (BTreeSet::from([last]), Vec::new());
        while let Some(index) = needed.pop_last() {
            for span in sources(&text, &stages[index]) {
                let name = expand(text[span.clone()].trim_matches(['"', '\'']), &globals);
                match find_stage(&name, index) {
                    Some(stage) => drop(needed.insert(stage)),
                    None if name == "scratch" => {}
                    None if name.is_empty() => {
                        let line = line_at(&text, span.start);
                        return Err(Error::Invalid(format!(
                            "line {line} names no image; is an ARG unset?"
                        )));
                    }
                    None => named.push((span, name)),
                }
            }
        }
        named.sort_by_key(|(span, _)| span.start);
        let bases = Vec::from_iter(BTreeSet::from_iter(named.iter().map(|(_, name)| name.clone())));
        if bases.len() > MAX_BASES {
            return Err(Error::Invalid(format!("a build can use at most {MAX_BASES} images")));
        }
        let position = |name: String| bases.partition_point(|base| *base < name);
        let references = named.into_iter().map(|(span, name)| (span, position(name))).collect();
        let offsets = |stage: &Stage| {
            [stage.from.from.span.start]
                .into_iter()
                .chain(stage.instructions.iter().map(offset))
                .collect()
        };
        let steps = stages.iter().map(offsets).collect();
        drop(stages);
        drop(parsed);
        Ok(Self { text, arguments, target, bases, references, steps })
    }

    /// The images that the build needs, as the Dockerfile names them once its arguments are filled in.
    pub fn bases(&self) -> &[String] {
        &self.bases
    }

    /// The text with each of `bases` replaced by its id among `ids`.
    pub(crate) fn with_ids(&self, ids: &[&str]) -> String {
        let mut text = self.text.clone();
        for (span, base) in self.references.iter().rev() {
            text.replace_range(span.clone(), ids[*base]);
        }
        text
    }

    /// The number and the text of the line on which a step begins. Buildah counts both from 1.
    pub(crate) fn line_of(&self, stage: usize, step: usize) -> Option<(usize, String)> {
        let offset = *self.steps.get(stage.checked_sub(1)?)?.get(step.checked_sub(1)?)?;
        Some((line_at(&self.text, offset), self.text[offset..].lines().next()?.to_owned()))
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text[..offset].matches('\n').count()
}

/// The values of the `ARG`s before the first `FROM`.
fn global_arguments(
    parsed: &parse_dockerfile::Dockerfile,
    given: &BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    let platform = ["BUILD", "TARGET"]
        .map(|side| PLATFORM.map(|(name, it)| (format!("{side}{name}"), it.into())));
    let mut values = BTreeMap::from_iter(platform.into_iter().flatten());
    for found in parsed.global_args().flat_map(|it| DECLARATION.captures_iter(&it.arguments.value))
    {
        let default = found.get(2).or(found.get(4)).map(|it| expand(it.as_str(), &values));
        let default = default.or(found.get(3).map(|it| it.as_str().to_owned()));
        values
            .extend(given.get(&found[1]).cloned().or(default).map(|it| (found[1].to_owned(), it)));
    }
    values
}

/// Fills in `$NAME`, `${NAME}`, `${NAME:-default}` and `${NAME:+other}`.
fn expand(text: &str, values: &BTreeMap<String, String>) -> String {
    let value = |found: &Captures| {
        let group = |number| found.get(number).map(|it| it.as_str());
        let value =
            group(1).or(group(2)).and_then(|name| values.get(name)).map_or("", String::as_str);
        match (group(3), value.is_empty()) {
            (Some("-"), true) | (Some("+"), false) => expand(&found[4], values),
            _ => value.to_owned(),
        }
    };
    VARIABLE.replace_all(text, value).into_owned()
}

/// The places where a stage names an image or another stage.
fn sources(text: &str, stage: &Stage) -> Vec<Range<usize>> {
    let source = |flag: &Flag| {
        let span = flag.value.as_ref()?.span.clone();
        match &*flag.name.value {
            "from" => Some(span),
            "mount" => {
                let found = MOUNT_SOURCE.captures(&text[span.clone()])?.get(1)?;
                Some(span.start + found.start()..span.start + found.end())
            }
            _ => None,
        }
    };
    let flags = stage.instructions.iter().flat_map(|instruction| match instruction {
        Instruction::Copy(copy) => &copy.options[..],
        Instruction::Run(run) => &run.options[..],
        _ => &[],
    });
    [stage.from.image.span.clone()].into_iter().chain(flags.filter_map(source)).collect()
}

fn offset(instruction: &Instruction) -> usize {
    use Instruction::*;
    let keyword = match instruction {
        Add(it) => &it.add,
        Arg(it) => &it.arg,
        Cmd(it) => &it.cmd,
        Copy(it) => &it.copy,
        Entrypoint(it) => &it.entrypoint,
        Env(it) => &it.env,
        Expose(it) => &it.expose,
        From(it) => &it.from,
        Healthcheck(it) => &it.healthcheck,
        Label(it) => &it.label,
        Maintainer(it) => &it.maintainer,
        Onbuild(it) => &it.onbuild,
        Run(it) => &it.run,
        Shell(it) => &it.shell,
        Stopsignal(it) => &it.stopsignal,
        User(it) => &it.user,
        Volume(it) => &it.volume,
        Workdir(it) => &it.workdir,
        _ => return 0,
    };
    keyword.span.start
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "ARG V=1 REGISTRY\nARG BASE=\"go:$V\"\nFROM unused\nfrom ${BASE} AS Make\nRUN <<END\nFROM no\nEND\n\
                        FROM ${REGISTRY:-hub}/os\nCOPY --from=make /a /a\nCOPY --from=tool:2 /b /b\n\
                        RUN --mount=type=bind,from=tool:2,target=/c \\\n  ls\n";

    fn parse(text: &str, version: Option<&str>, target: Option<&str>) -> Dockerfile {
        let arguments = version.map(|it| ("V".to_owned(), it.to_owned())).into_iter().collect();
        Dockerfile::parse(text, arguments, target.map(String::from)).unwrap()
    }

    #[test]
    fn only_the_images_of_the_stages_that_the_target_needs_are_bases() {
        assert_eq!(parse(TEXT, None, None).bases(), ["go:1", "hub/os", "tool:2"]);
        assert_eq!(parse(TEXT, Some("7"), Some("make")).bases(), ["go:7"]);
    }

    #[test]
    fn each_base_is_replaced_where_it_is_named_and_no_line_moves() {
        let expected =
            TEXT.replace("${BASE}", "G").replace("${REGISTRY:-hub}/os", "O").replace("tool:2", "T");
        for text in [TEXT.to_owned(), TEXT.replace('\n', "\r\n")] {
            let dockerfile = parse(&text, None, None);
            assert_eq!(dockerfile.with_ids(&["G", "O", "T"]), expected);
            assert_eq!(dockerfile.line_of(3, 2), Some((9, "COPY --from=make /a /a".to_owned())));
        }
    }
}
