//! Recognises and loads ELF and bzImage kernels.

use std::fs::File;
use std::os::unix::fs::FileExt;

use linux_loader::elf::{ELFCLASS64, Elf64_Ehdr, Elf64_Phdr, PT_INTERP, PT_LOAD};
use linux_loader::loader::bootparam::{XLF_KERNEL_64, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use vm_memory::{ByteValued, GuestAddress, GuestMemoryMmap};

use super::BootProtocol;
use super::notes::Notes;
use crate::error::{Error, Result};
use crate::layout;

const ELF_EXECUTABLE: u16 = 2;
const ELF_X86_64: u16 = 62;
const SETUP_HEADER_OFFSET: u64 = 0x1f1;
const SETUP_HEADER_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
const BZIMAGE_64_BIT_ENTRY: u64 = 0x200;

/// What a kernel file's headers say.
pub(super) struct KernelImage {
    /// The guest address at which the memory that the kernel needs ends.
    pub end: u64,
    pub entry: Entry,
    is_bzimage: bool,
}

/// Where a kernel is entered, and by which protocol.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    Linux { address: GuestAddress, header: setup_header },
    Pvh { address: GuestAddress, is_linux: bool },
}

impl KernelImage {
    /// Reads and checks a kernel's headers. The file comes from the user, so it may be anything.
    pub fn examine(file: &File, protocol: BootProtocol) -> Result<Self> {
        let len = file.metadata().map_err(|cause| refuse(&cause.to_string()))?.len();
        let elf = read::<Elf64_Ehdr>(file, 0).filter(|elf| elf.e_ident.starts_with(b"\x7fELF"));
        let setup = read::<setup_header>(file, SETUP_HEADER_OFFSET);
        match (elf, setup.filter(|setup| { setup.header } == SETUP_HEADER_MAGIC)) {
            (Some(elf), _) => Self::examine_elf(file, len, &elf, protocol),
            (None, Some(_)) if protocol == BootProtocol::Pvh => {
                Err(refuse("a bzImage that cannot be unpacked has no PVH entry point"))
            }
            (None, Some(setup)) => Self::examine_bzimage(len, setup),
            (None, None) => Err(refuse("it is neither an ELF file nor a bzImage")),
        }
    }

    fn examine_elf(
        file: &File,
        len: u64,
        elf: &Elf64_Ehdr,
        protocol: BootProtocol,
    ) -> Result<Self> {
        if elf.e_ident[4] != ELFCLASS64 || elf.e_machine != ELF_X86_64 {
            return Err(refuse("it is not built for x86-64"));
        }
        let header = |n: u16| {
            read(file, elf.e_phoff.checked_add(u64::from(n) * size_of::<Elf64_Phdr>() as u64)?)
        };
        let segments: Option<Vec<Elf64_Phdr>> = (0..elf.e_phnum).map(header).collect();
        let mut segments = segments.ok_or_else(|| refuse("it is cut off"))?;
        let notes = Notes::read(file, &segments);
        // FreeBSD's kernel names an interpreter too.
        let is_program =
            notes.pvh_entry.is_none() && segments.iter().any(|s| s.p_type == PT_INTERP);
        if elf.e_type != ELF_EXECUTABLE || is_program {
            return Err(refuse("it is a program or a library"));
        }
        let span = |s: &Elf64_Phdr| s.p_paddr..s.p_paddr.saturating_add(s.p_memsz.max(s.p_filesz));
        segments.retain(|s| s.p_type == PT_LOAD && s.p_memsz.max(s.p_filesz) > 0);
        if segments.iter().any(|s| s.p_offset.saturating_add(s.p_filesz) > len) {
            return Err(refuse("it is cut off"));
        }
        if segments.iter().any(|segment| segment.p_paddr < layout::KERNEL.0) {
            return Err(refuse("it loads below 1 MiB"));
        }
        let is_inside = |address| segments.iter().any(|segment| span(segment).contains(&address));
        let entry = Entry::of_elf(elf.e_entry, &notes, protocol, is_inside).map_err(refuse)?;
        let end = segments.iter().map(|segment| span(segment).end).max().unwrap_or(0);
        Ok(Self { end, entry, is_bzimage: false })
    }

    fn examine_bzimage(len: u64, setup: setup_header) -> Result<Self> {
        if setup.version < 0x20c || setup.xloadflags & XLF_KERNEL_64 == 0 {
            return Err(refuse("it has no 64-bit entry point"));
        }
        if len < setup_len(&setup) + u64::from(setup.syssize).saturating_sub(1) * 16 {
            return Err(refuse("it is cut off"));
        }
        // It is loaded at 1 MiB, and unpacks itself at its preferred address.
        let unpacked = setup.pref_address.saturating_add(setup.init_size.into());
        let address = GuestAddress(layout::KERNEL.0 + BZIMAGE_64_BIT_ENTRY);
        let entry = Entry::Linux { address, header: setup };
        Ok(Self { end: unpacked.max(layout::KERNEL.0 + len), entry, is_bzimage: true })
    }

    /// Copies the kernel into guest memory.
    pub fn load(&self, memory: &GuestMemoryMmap, file: &mut File) -> Result<()> {
        let loaded = if self.is_bzimage {
            BzImage::load(memory, Some(layout::KERNEL), file, None)
        } else {
            // Given an offset, linux-loader does not parse the notes, which `Notes` has read
            // already.
            Elf::load(memory, Some(GuestAddress(0)), file, None)
        };
        loaded.map(drop).map_err(|cause| refuse(&cause.to_string()))
    }
}

impl Entry {
    /// Chooses between an ELF kernel's PVH entry point and `own`, the entry point in its ELF
    /// header.
    fn of_elf(
        own: u64,
        &Notes { pvh_entry, is_linux }: &Notes,
        protocol: BootProtocol,
        is_inside: impl Fn(u64) -> bool,
    ) -> Result<Self, &'static str> {
        let pvh_entry = pvh_entry.map(u64::from);
        let has_own = is_inside(own) && pvh_entry != Some(own);
        let by_pvh = match protocol {
            BootProtocol::Auto => pvh_entry.is_some() && !(is_linux && has_own),
            BootProtocol::Linux => false,
            BootProtocol::Pvh => true,
        };
        match (by_pvh, pvh_entry) {
            (true, None) => Err("it has no PVH entry point (the note XEN_ELFNOTE_PHYS32_ENTRY)"),
            (true, Some(entry)) if is_inside(entry) => {
                Ok(Self::Pvh { address: GuestAddress(entry), is_linux })
            }
            (true, Some(_)) => Err("its PVH entry point is not a physical address inside it"),
            (false, _) if has_own => {
                let (boot_flag, header) = (0xaa55, SETUP_HEADER_MAGIC);
                let header = setup_header { boot_flag, header, ..Default::default() };
                Ok(Self::Linux { address: GuestAddress(own), header })
            }
            (false, Some(_)) => Err("it has only a PVH entry point; leave out --boot-protocol"),
            (false, None) => Err("its entry point is not a physical address inside it"),
        }
    }
}

/// The size of a bzImage's real-mode part, which precedes the kernel in the file.
fn setup_len(setup: &setup_header) -> u64 {
    let sectors = if setup.setup_sects == 0 { 4 } else { setup.setup_sects };
    (u64::from(sectors) + 1) * 512
}

fn read<T: ByteValued + Default>(file: &File, offset: u64) -> Option<T> {
    let mut value = T::default();
    file.read_exact_at(value.as_mut_slice(), offset).ok().map(|()| value)
}

fn refuse(why: &str) -> Error {
    Error::NotAKernel(why.to_owned())
}
