//! Templates: the operator's, which all keys have, and each key's own builds and snapshots.

mod builder;
mod builds;
mod catalog;
mod dockerfile;
mod prepare;
mod uploads;

pub(crate) use self::builder::{BuildRequest, TemplateBuilder};
pub(crate) use self::builds::Builds;
pub(crate) use self::catalog::{Catalog, DEFAULT_TAG, Found, Template, Version, split_tag};
pub(crate) use self::prepare::prepare_shared;
pub(crate) use self::uploads::Uploads;
