//! `mvm volume`: creates, shows and removes volumes.

use std::process::ExitCode;

use anyhow::Result;
use mvm_api::{CreateVolume, VolumeInfo, VolumeList};
use mvm_client::Client;
use mvm_wire::units::size;

use super::{remove_each, success};
use crate::args::Volume;
use crate::output::{self, Output};

pub async fn run(client: &Client, out: Output, command: Volume) -> Result<ExitCode> {
    let name_of = |volume: &VolumeInfo| volume.name.to_string();
    match command {
        Volume::Create { name, size: size_bytes } => {
            out.show(&client.create_volume(&CreateVolume { name, size_bytes }).await?, name_of)
        }
        Volume::List => list(client, out).await,
        Volume::Inspect { volume } => out.show(&client.get_volume(&volume).await?, |volume| {
            output::fields([
                ("Name", Some(volume.name.to_string())),
                ("Size", Some(size(volume.size_bytes))),
                ("Saved", Some(volume.saved.clone())),
                ("Encrypted", volume.encrypted.then(|| "yes".to_owned())),
                ("In use by", volume.holder.clone()),
            ])
        }),
        Volume::Rm { volumes, force } => {
            return remove_each(out, &volumes, async |name| {
                client.remove_volume(name, force).await
            })
            .await;
        }
        Volume::Unlock { volume } => out.show(&client.unlock_volume(&volume).await?, name_of),
    }
    .map(success)
}

async fn list(client: &Client, out: Output) -> Result<()> {
    let VolumeList { volumes, unreadable } = client.list_volumes().await?;
    unreadable.iter().for_each(output::print_error);
    let row = |volume: &VolumeInfo| {
        let holder = volume.holder.clone().unwrap_or("-".to_owned());
        [volume.name.to_string(), size(volume.size_bytes), volume.saved.clone(), holder]
    };
    let header = ["NAME", "SIZE", "SAVED", "IN USE BY"];
    out.show(&volumes, |volumes| output::table_with_header(header, volumes.iter().map(row)))
}
