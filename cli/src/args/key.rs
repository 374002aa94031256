//! The arguments of `mvm key`, and the parser for every flag that names a key.

use std::ffi::OsStr;
use std::path::PathBuf;

use clap::builder::{StringValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Command, Error, Subcommand};
use mvm_store::KeySource;

#[derive(Subcommand)]
pub enum Key {
    /// Write a new key to a file
    Generate { file: PathBuf },
    /// Move all that --key opens in the store to another key, without rewriting any data
    Change {
        /// A key file, or kms:KEY
        #[arg(value_parser = KeyParser)]
        new: KeySource,
    },
}

/// Parses the name of a key. Unlike clap's default parser, it does not quote the value in an error,
/// because the user may have passed the secret itself by mistake.
#[derive(Clone)]
pub(super) struct KeyParser;

impl TypedValueParser for KeyParser {
    type Value = KeySource;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &OsStr,
    ) -> Result<KeySource, Error> {
        let text = StringValueParser::new().parse_ref(command, arg, value)?;
        text.parse().map_err(|error| Error::raw(ErrorKind::ValueValidation, format!("{error}\n")))
    }
}
