//! What a pool's file holds.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use serde::Deserialize;

use crate::launch::Recipe;
use crate::proxy::ServiceSettings;

#[derive(Clone)]
pub(crate) struct Spec {
    pub recipe: Arc<Recipe>,
    pub size: u32,
    /// If the pool is a service's.
    pub service: Option<Arc<ServiceSettings>>,
}

#[derive(Deserialize)]
struct Written(Recipe, u32, #[serde(default)] Option<ServiceSettings>);

impl Spec {
    pub(super) fn read(path: &Path) -> io::Result<Self> {
        let Written(recipe, size, service) = serde_json::from_slice(&fs::read(path)?)?;
        Ok(Self { recipe: Arc::new(recipe), size, service: service.map(Arc::new) })
    }

    /// It is synced, since a pool outlives a crash of the host.
    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        let mut staged = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        let bytes = serde_json::to_vec(&(&*self.recipe, self.size, self.service.as_deref()))?;
        io::Write::write_all(&mut staged, &bytes)?;
        staged.as_file().sync_all()?;
        Ok(staged.persist(path).map(drop)?)
    }
}
