//! The arguments of `mvm image`.

use std::path::PathBuf;

use clap::Subcommand;
use mvm_api::Name;

#[derive(Subcommand)]
pub enum Image {
    /// Fetch an image from a registry, with Docker's credentials
    Pull {
        #[arg(value_name = "REF")]
        reference: String,
        /// Its name in the store [default: one made from REF]
        #[arg(long)]
        name: Option<Name>,
        /// Replace another image of that name
        #[arg(long)]
        force: bool,
    },
    /// Import an OCI layout, an OCI or `docker save` archive, or a root as a folder or a tar
    Import {
        path: PathBuf,
        name: Name,
        /// Import a raw disk image, for use with --disk
        #[arg(long)]
        raw: bool,
        /// Replace another image of that name
        #[arg(long)]
        force: bool,
    },
    /// Turn a VM's files into an image
    Commit {
        vm: Name,
        name: Name,
        /// Replace another image of that name
        #[arg(long)]
        force: bool,
    },
    /// Give an image a second name
    Tag {
        /// Its name or id, as `mvm image list` shows them
        image: Name,
        /// The second name
        name: Name,
        /// Replace another image of that name
        #[arg(long)]
        force: bool,
    },
    /// List the images, oldest first
    List,
    /// Remove images' names; their VMs and snapshots go on
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
        /// Remove an encrypted one without its key
        #[arg(long)]
        force: bool,
    },
}
