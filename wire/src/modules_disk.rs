//! The layout of the modules disk, from which a guest's agent loads kernel modules on demand.
//!
//! The disk starts with an [`Index`], encoded as one [message](crate::frame). Each module follows
//! as a zstd frame. A guest keeps the disk that it was booted with, so the layout can change
//! together with the agent.

use std::io::{self, Read, Seek};

use serde::{Deserialize, Serialize};

use crate::frame;

/// The version in the index's header.
pub const VERSION: u32 = 1;

/// The modules on a disk. Each comes after those that it depends on.
#[derive(Default, Serialize, Deserialize)]
pub struct Index(pub Vec<Module>);

/// One module on the disk.
#[derive(Default, Serialize, Deserialize)]
pub struct Module {
    /// The module's name, with `_` for each `-`.
    pub name: String,
    /// Other names by which the kernel asks for it. A `*` stands for any text.
    pub aliases: Vec<String>,
    /// The names of the modules that it needs.
    pub dependencies: Vec<String>,
    /// Where its zstd frame starts, counted from the end of the index.
    pub offset: u64,
    pub packed_len: usize,
    pub len: usize,
}

impl Index {
    /// Encodes the index, for the start of a disk.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        Ok(frame::encode(VERSION, self)?)
    }

    /// Reads a disk's index, and returns it with the offset at which it ends.
    pub fn read(mut disk: impl Read + Seek) -> io::Result<(Self, u64)> {
        Ok((frame::read(VERSION, &mut disk)?, disk.stream_position()?))
    }

    /// The modules that have `wanted` as a name or an alias, each after all that it depends on.
    pub fn load_order(&self, wanted: &str) -> Vec<&Module> {
        let (wanted, mut order) = (wanted.replace('-', "_"), Vec::<&Module>::new());
        for module in self.0.iter().rev() {
            if module.name == wanted
                || module.aliases.iter().any(|alias| matches(&alias.replace('-', "_"), &wanted))
                || order.iter().any(|user| user.dependencies.contains(&module.name))
            {
                order.push(module);
            }
        }
        order.reverse();
        order
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    text.strip_prefix(start).is_some_and(|text| {
        (0..=text.len()).filter_map(|at| text.get(at..)).any(|end| matches(rest, end))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_or_an_alias_gives_a_module_after_all_that_it_needs() {
        let words = |text: &str| text.split_whitespace().map(str::to_owned).collect();
        let modules = [
            ("llc", "", ""),
            ("loop", "block-major-7-*", ""),
            ("stp", "", "llc built_in"),
            ("bridge", "rtnl-link-bridge", "stp"),
            ("br_netfilter", "", "bridge"),
        ];
        let index = Index(Vec::from(modules.map(|(name, aliases, dependencies)| Module {
            name: name.to_owned(),
            aliases: words(aliases),
            dependencies: words(dependencies),
            ..Module::default()
        })));
        let order = |wanted| Vec::from_iter(index.load_order(wanted).iter().map(|it| &*it.name));
        assert_eq!(order("rtnl-link-bridge"), ["llc", "stp", "bridge"]);
        assert_eq!(order("br-netfilter").len(), 4);
        assert_eq!([order("block-major-7-12"), order("block-major-70-1")], [vec!["loop"], vec![]]);
    }
}
