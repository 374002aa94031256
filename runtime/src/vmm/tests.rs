//! Tests of a VM's folder.

use std::fs::{self, File};
use std::io::Write;

use super::VmDir;

#[test]
fn an_inherited_log_outlasts_its_old_folder_even_if_that_had_no_index() {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = ["old", "new"].map(|name| VmDir::create(folder.path().join(name)).unwrap());
    fs::write(old.location().join("console.log"), "before\n").unwrap();
    new.create_vmm_files().unwrap();
    let files = new.inherit_log(&old).unwrap();
    old.remove();
    files.log.into_owned::<File>().unwrap().write_all(b"after\n").unwrap();
    let log = std::io::read_to_string(new.open_console_log().unwrap()).unwrap();
    assert_eq!(log, "before\nafter\n");
    assert!(new.open_console_index().unwrap().is_some());
}
