//! Compares two maps by their hashes, and reads only the nodes that differ.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{LeafNo, MapReader, PageNo};
use crate::{ContentHash, Result};

impl MapReader {
    /// Counts the pages that differ between two maps. A page beyond the end of a map counts as
    /// zero.
    pub async fn count_differences(&self, other: &Self) -> Result<u64> {
        let sections = [self, other].into_iter().flat_map(|map| map.root().tree.sections.iter());
        let mut count = 0;
        for number in sections.map(|section| section.number).collect::<BTreeSet<u32>>() {
            let (own, others) =
                tokio::try_join!(self.leaf_contents(number), other.leaf_contents(number))?;
            let (own, others) = tokio::try_join!(
                self.pages_unlike(number, &others),
                other.pages_unlike(number, &own)
            )?;
            let changed = own.iter().filter(|(page, hash)| others.get(page) != Some(hash)).count();
            count +=
                (changed + others.keys().filter(|page| !own.contains_key(page)).count()) as u64;
        }
        Ok(count)
    }

    /// The content hash of each leaf in the section with this number.
    pub(super) async fn leaf_contents(&self, number: u32) -> Result<HashMap<LeafNo, ContentHash>> {
        let Some(position) = self.root().tree.find_section(number) else {
            return Ok(HashMap::new());
        };
        let contents = self.leaf_refs(position).await?.iter().map(|leaf| leaf.content);
        Ok(self.root().tree.sections[position].leaf_numbers().zip(contents).collect())
    }

    /// The page hashes of those leaves of a section whose content differs from that in `others`.
    async fn pages_unlike(
        &self,
        number: u32,
        others: &HashMap<LeafNo, ContentHash>,
    ) -> Result<BTreeMap<PageNo, ContentHash>> {
        let Some(position) = self.root().tree.find_section(number) else {
            return Ok(BTreeMap::new());
        };
        let leaves = self
            .scan_section(position, |leaf, content| others.get(&leaf) != Some(&content))
            .await?;
        Ok(leaves
            .iter()
            .flat_map(|leaf| leaf.pages())
            .map(|(page, hash, _)| (page, hash))
            .collect())
    }
}
