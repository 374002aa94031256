//! Removes snapshots by label, age and count.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use crate::read::run_concurrently;
use crate::verify::PageChecker;
use crate::{Error, Header, Name, Progress, Result, Store};

/// A rule for which snapshots to remove. At least one of `keep` and `older_than` must be given.
pub struct Retention {
    /// The labels that select snapshots. A snapshot must have all of them, and a tag must have been
    /// given one of them itself, and not only have inherited it.
    pub filters: Vec<(String, String)>,
    /// How many of the newest selected snapshots stay, whatever their age. All names of one id
    /// count once.
    pub keep: Option<usize>,
    /// Only snapshots that are older than this are removed.
    pub older_than: Option<Duration>,
    pub dry_run: bool,
}

/// What pruning did, or would do.
#[derive(Debug)]
pub struct Pruned {
    /// The removed names, oldest first.
    pub removed: Vec<Header>,
    /// How many of the selected names stay, including `spared`.
    pub kept: usize,
    /// The names that the rule would remove, but that stay because they may be tags.
    pub spared: Vec<Name>,
}

impl Store {
    /// Removes the snapshots that `rule` selects, among those that the caller's key opens.
    pub async fn prune(&self, rule: &Retention) -> Result<Pruned> {
        if rule.filters.is_empty() {
            return Err(Error::Invalid("give a label to prune by".to_owned()));
        }
        if rule.keep.is_none() && rule.older_than.is_none() {
            let hint = "give --keep or --older-than (in the API, keep or older_than_ms); \
                        --keep 0 removes every match";
            return Err(Error::Invalid(hint.to_owned()));
        }
        let mut matches = self.own_matches(&rule.filters).await?;
        matches.sort_by_key(|header| (header.created, header.name.clone()));
        let (count, maybe_tags) = (matches.len(), unmarked_tags(&matches));
        let mut newest = HashSet::new();
        for header in matches.iter().rev() {
            if newest.len() < rule.keep.unwrap_or(0) {
                newest.insert(header.id);
            }
        }
        let is_due = |header: &Header| {
            let is_older = |age: Duration| header.created.elapsed().is_ok_and(|own| own > age);
            !newest.contains(&header.id) && rule.older_than.is_none_or(is_older)
        };
        let (due, mut survivors): (Vec<Header>, Vec<Header>) =
            matches.into_iter().partition(is_due);
        let (spared, to_remove): (Vec<Header>, Vec<Header>) =
            due.into_iter().partition(|header| maybe_tags.contains(&header.name));
        if newest.is_empty() {
            survivors = Vec::from_iter(survivors.pop());
        } else {
            survivors.retain(|header| newest.contains(&header.id));
        }
        if !to_remove.is_empty() {
            self.check_survivors(&survivors).await?;
        }

        let mut removed = Vec::new();
        for header in to_remove {
            if rule.dry_run {
                removed.push(header);
            } else if self.still_has(&header).await? {
                self.delete_name(&header).await?;
                removed.push(header);
            }
        }
        let spared = spared.into_iter().map(|header| header.name).collect();
        Ok(Pruned { kept: count - removed.len(), removed, spared })
    }

    /// The snapshots that `filters` select and that the caller's key opens.
    async fn own_matches(&self, filters: &[(String, String)]) -> Result<Vec<Header>> {
        let mut headers = self.list().await?.headers;
        headers.retain(|header| header.labels.selects_for_pruning(filters));
        let if_own = |header: Header| async move {
            match self.open(&header).await {
                Err(error) if error.is_locked() || error.is_damage() => Ok(Err(error)),
                other => other.map(|_| Ok(header)),
            }
        };
        let (own, others): (Vec<_>, Vec<_>) =
            run_concurrently(headers, if_own).await?.into_iter().partition(Result::is_ok);
        // If the caller can open none of them, its key is most likely wrong, so report that.
        if let Some(Err(error)) = others.into_iter().next().filter(|_| own.is_empty()) {
            return Err(error);
        }
        Ok(own.into_iter().flatten().collect())
    }

    /// Reads back all pages of the snapshots that are kept in place of older ones. If one of them
    /// is damaged, an older one may be the last that can be restored.
    async fn check_survivors(&self, survivors: &[Header]) -> Result<()> {
        let mut checker = PageChecker::new(self);
        for header in survivors {
            for root in self.open(header).await?.manifest.maps.into_values() {
                match checker.check(root, &Progress::default()).await {
                    Err(error) if error.is_damage() => {
                        return Err(damaged_survivor(header, &error));
                    }
                    other => other?,
                }
            }
        }
        Ok(())
    }
}

fn damaged_survivor(header: &Header, cause: &Error) -> Error {
    let (object, name) = (format!("the snapshot {}", header.name), &header.name);
    let flaw = crate::error::Flaw::new(format!(
        "{cause}; nothing was pruned, since it would be kept in place of older ones; \
         remove it with `mvm snapshot rm {name}`"
    ));
    Error::Damaged { object, flaw }
}

/// The names that may be tags made by an earlier release, which did not mark its tags. Such a tag
/// has its original's id and time. Where two names match in both, either may be the tag, so both
/// stay.
fn unmarked_tags(headers: &[Header]) -> HashSet<Name> {
    let mut groups = HashMap::<_, Vec<Name>>::new();
    for header in headers.iter().filter(|header| !header.labels.is_of_a_tag()) {
        groups.entry((header.id, header.created)).or_default().push(header.name.clone());
    }
    groups.into_values().filter(|names| names.len() > 1).flatten().collect()
}
