//! Writes tars entry by entry, including ones that no careful tool would.

use tar::{Builder, EntryType, Header};

pub const MTIME: i64 = 1_700_000_000;

#[derive(Clone)]
pub struct Entry {
    header: Header,
    records: Vec<(String, Vec<u8>)>,
    data: Vec<u8>,
}

pub fn file(path: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Entry {
    Entry { data: data.as_ref().to_vec(), ..Entry::new(EntryType::Regular, path.as_ref(), "") }
}

pub fn folder(path: &str) -> Entry {
    Entry::new(EntryType::Directory, path.as_bytes(), "").mode(0o755)
}

pub fn symlink(path: &str, target: &str) -> Entry {
    Entry::new(EntryType::Symlink, path.as_bytes(), target)
}

pub fn hard_link(path: &str, target: &str) -> Entry {
    Entry::new(EntryType::Link, path.as_bytes(), target)
}

pub fn special(path: &str, kind: EntryType, (major, minor): (u32, u32)) -> Entry {
    let mut entry = Entry::new(kind, path.as_bytes(), "");
    entry.header.set_device_major(major).unwrap();
    entry.header.set_device_minor(minor).unwrap();
    entry
}

pub fn tar(entries: impl IntoIterator<Item = Entry>) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for Entry { mut header, records, data } in entries {
        builder.append_pax_extensions(records.iter().map(|(k, v)| (&k[..], &v[..]))).unwrap();
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, &data[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

impl Entry {
    fn new(kind: EntryType, path: &[u8], target: &str) -> Self {
        let (mut header, mut records) = (Header::new_ustar(), Vec::new());
        header.set_entry_type(kind);
        header.set_mtime(MTIME.cast_unsigned());
        let fields = header.as_old_mut();
        for (field, key, text) in [
            (&mut fields.name, "path", path),
            (&mut fields.linkname, "linkpath", target.as_bytes()),
        ] {
            match field.get_mut(..text.len()) {
                Some(field) => field.copy_from_slice(text),
                None => records.push((key.to_owned(), text.to_vec())),
            }
        }
        Self { header, records, data: Vec::new() }.mode(0o644).owner(0, 0)
    }

    pub fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }

    pub fn owner(mut self, uid: u32, gid: u32) -> Self {
        self.header.set_uid(uid.into());
        self.header.set_gid(gid.into());
        self
    }

    pub fn pax(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.records.push((key.to_owned(), value.as_ref().to_vec()));
        self
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }
}
