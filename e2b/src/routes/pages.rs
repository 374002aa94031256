//! Splits a list into pages. A page's token names its last item, so a change of the list repeats and skips
//! no other.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result};

const MAX_LIMIT: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Page {
    limit: Option<usize>,
    next_token: Option<String>,
    #[serde(default)]
    order: Order,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

impl Page {
    /// Each item has a key that is unique, and that sorts by time.
    pub fn reply<T>(
        self,
        mut items: Vec<(String, T)>,
        describe: impl Fn(&T) -> Value,
    ) -> Result<Response> {
        let limit =
            Some(self.limit.unwrap_or(MAX_LIMIT)).filter(|limit| (1..=MAX_LIMIT).contains(limit));
        let limit =
            limit.ok_or_else(|| Error::invalid(format!("a page has 1 to {MAX_LIMIT} items")))?;
        let compare = |one: &String, other: &String| {
            if self.order == Order::Asc { one.cmp(other) } else { other.cmp(one) }
        };
        items.retain(|(key, _)| {
            self.next_token.as_ref().is_none_or(|last| compare(key, last).is_gt())
        });
        items.sort_by(|one, other| compare(&one.0, &other.0));
        let next = (items.len() > limit).then(|| [("x-next-token", items[limit - 1].0.clone())]);
        Ok((next, Json(Value::from_iter(items.iter().take(limit).map(|(_, item)| describe(item)))))
            .into_response())
    }
}
