//! Builds the router and its OpenAPI document together. What the document says of an operation
//! comes from the types of its handler, so the two cannot drift apart. The same types say which
//! query parameters and body a route reads, and a request with any other is refused.

use std::sync::Arc;

use axum::extract::State;
use axum::handler::Handler;
use axum::http::HeaderMap;
use axum::middleware::from_fn_with_state;
use axum::routing::{MethodFilter, on};
use axum::{Json, Router};
use mvm_api::{Failure, STORE_HEADER};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use super::HEALTH;
use super::inputs::{self, Inputs};
use crate::error::Result;
use crate::wiring::Components;

pub(super) const JSON: &str = "application/json";

/// An operation's description, as its parts add to it.
pub(super) struct Operation<'a> {
    fields: &'a mut Value,
    schemas: &'a mut SchemaGenerator,
}

impl Operation<'_> {
    pub fn schema<T: JsonSchema>(&mut self) -> Value {
        self.schemas.subschema_for::<T>().into()
    }

    pub fn parameter(&mut self, parameter: Value) {
        let mut all = self.fields["parameters"].as_array().cloned().unwrap_or_default();
        all.push(parameter);
        self.fields["parameters"] = all.into();
    }

    pub fn query<T: JsonSchema>(&mut self, name: &str, description: &str) {
        let schema = self.schema::<T>();
        self.parameter(
            json!({"in": "query", "name": name, "description": description, "schema": schema}),
        );
    }

    pub fn request(&mut self, media: &str, schema: Value, is_required: bool) {
        self.fields["requestBody"] =
            json!({"required": is_required, "content": {media: {"schema": schema}}});
    }

    /// One status may have several kinds of content.
    pub fn response(&mut self, status: &str, description: &str, content: Option<(&str, Value)>) {
        let response = &mut self.fields["responses"][status];
        response["description"] = description.into();
        if let Some((media, schema)) = content {
            response["content"][media]["schema"] = schema;
        }
    }
}

/// A handler's argument or result, which adds its share to the operation's description.
pub(super) trait Part {
    /// The query parameters that it reads.
    const QUERY: &[&str] = &[];
    const READS_BODY: bool = false;

    fn describe(_: &mut Operation) {}
}

impl<T> Part for State<Arc<T>> {}
impl Part for HeaderMap {}

impl<T: Part> Part for Result<T> {
    fn describe(operation: &mut Operation) {
        T::describe(operation);
    }
}

impl<T: JsonSchema> Part for Json<T> {
    fn describe(operation: &mut Operation) {
        let schema = operation.schema::<T>();
        operation.response("200", "Done", Some((JSON, schema)));
    }
}

/// A handler whose arguments and result are all `Part`s.
pub(super) trait Described<Arguments> {
    fn describe(operation: &mut Operation);
    fn inputs() -> Inputs;
}

macro_rules! described {
    ($(($($argument:ident),*))*) => {$(
        impl<H, R, $($argument: Part),*> Described<($($argument,)*)> for H
        where
            H: FnOnce($($argument),*) -> R,
            R: Future<Output: Part>,
        {
            fn describe(operation: &mut Operation) {
                $($argument::describe(operation);)*
                R::Output::describe(operation);
            }

            fn inputs() -> Inputs {
                let query: &[&[&str]] = &[$($argument::QUERY),*];
                Inputs { query: query.concat(), has_body: false $(|| $argument::READS_BODY)* }
            }
        }
    )*};
}
described!(()(A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E)(A, B, C, D, E, F)(A, B, C, D, E, F, G));

/// The operation's path, method, name and summary, and what describes the rest.
type Entry = ([&'static str; 4], fn(&mut Operation));

/// The routes that have been added so far.
#[derive(Default)]
pub(super) struct Api {
    pub router: Router<Components>,
    entries: Vec<Entry>,
}

macro_rules! methods {
    ($($method:ident: $filter:ident),*) => {$(
        pub fn $method<H: Handler<T, Components> + Described<A>, T: 'static, A>(
            mut self,
            path: &'static str,
            handler: H,
            name: &'static str,
            summary: &'static str,
        ) -> Self {
            let check = from_fn_with_state(Arc::new(H::inputs()), inputs::check);
            self.router = self.router.route(path, on(MethodFilter::$filter, handler).route_layer(check));
            self.entries.push(([path, stringify!($method), name, summary], H::describe));
            self
        }
    )*};
}

impl Api {
    methods!(get: GET, post: POST, patch: PATCH, delete: DELETE);

    pub fn document(&self) -> Value {
        let settings = SchemaSettings::draft2020_12()
            .with(|it| it.definitions_path = "/components/schemas".into());
        let (mut schemas, mut paths) = (settings.into_generator(), json!({}));
        for &([path, method, name, summary], describe) in &self.entries {
            let fields = &mut paths[path][method];
            let failure = json!({"$ref": "#/components/responses/Failure"});
            *fields = json!({"operationId": name, "summary": summary, "responses": {"4XX": failure, "5XX": failure}});
            if path == HEALTH {
                fields["security"] = json!([]);
            }
            describe(&mut Operation { fields, schemas: &mut schemas });
        }
        let failure = schemas.subschema_for::<Failure>();
        json!({
            "openapi": "3.1.0",
            "info": {
                "title": "mvm",
                "description": "Snapshot and restore for microVMs. Replies may gain fields, and errors new codes.",
                "version": env!("CARGO_PKG_VERSION"),
                "license": {"name": env!("CARGO_PKG_LICENSE"), "identifier": env!("CARGO_PKG_LICENSE")},
            },
            "security": [{"token": []}],
            "paths": paths,
            "components": {
                "securitySchemes": {"token": {
                    "type": "http",
                    "scheme": "bearer",
                    "description": "A line of the token file. The Unix socket needs none.",
                }},
                "parameters": {"Store": {
                    "in": "header",
                    "name": STORE_HEADER,
                    "description": "The caller's store, form-encoded: `url`, `key`, `compression`, `HOME` and `AWS_*`",
                    "schema": {"type": "string"},
                }},
                "responses": {"Failure": {"description": "Refused, or failed", "content": {JSON: {"schema": failure}}}},
                "schemas": schemas.take_definitions(true),
            },
        })
    }
}
