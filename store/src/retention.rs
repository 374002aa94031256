//! Removes snapshots by label, age and count.

use std::time::Duration;

use crate::read::for_all;
use crate::{Error, Header, Result, Store};

pub struct Retention {
    /// A snapshot must have all of these labels.
    pub filters: Vec<(String, String)>,
    /// So many of the newest that have them stay, whatever their age.
    pub keep: usize,
    /// Those that are younger stay too.
    pub older_than: Option<Duration>,
    pub dry_run: bool,
}

impl Store {
    /// Sees only the snapshots that this caller can open. Returns those that it has removed, or
    /// would, oldest first, and how many with those labels it keeps.
    pub async fn prune(&self, rule: &Retention) -> Result<(Vec<Header>, usize)> {
        if rule.filters.is_empty() {
            return Err(Error::Invalid("give a label to prune by".to_owned()));
        }
        let mut headers = self.list().await?.headers;
        headers.retain(|header| header.labels.has_all(&rule.filters));
        let if_own = |header: Header| async move {
            match self.open(&header).await {
                Err(error) if error.is_locked() || error.is_damage() => Ok(Err(error)),
                other => other.map(|_| Ok(header)),
            }
        };
        let (own, others): (Vec<_>, Vec<_>) =
            for_all(headers, if_own).await?.into_iter().partition(Result::is_ok);
        // If none is this caller's, its key is most likely wrong.
        if let Some(Err(error)) = others.into_iter().next().filter(|_| own.is_empty()) {
            return Err(error);
        }
        let mut doomed: Vec<Header> = own.into_iter().flatten().collect();
        doomed.sort_by_key(|header| (header.created, header.name.clone()));
        let count = doomed.len();
        doomed.truncate(count.saturating_sub(rule.keep));
        doomed.retain(|it| {
            rule.older_than.is_none_or(|age| it.created.elapsed().is_ok_and(|own| own > age))
        });

        let mut removed = Vec::new();
        for header in doomed {
            if rule.dry_run {
                removed.push(header);
            } else if self.still_has(&header).await? {
                self.unname(&header).await?;
                removed.push(header);
            }
        }
        let kept = count - removed.len();
        Ok((removed, kept))
    }
}
