//! Recognises and loads ELF and bzImage kernels.

use std::fs::File;
use std::os::unix::fs::FileExt;

use linux_loader::elf::{ELFCLASS64, Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use linux_loader::loader::bootparam::{XLF_KERNEL_64, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use vm_memory::{ByteValued, GuestAddress, GuestMemoryMmap};

use crate::error::{Error, Result};
use crate::layout;

const ELF_EXECUTABLE: u16 = 2;
const ELF_X86_64: u16 = 62;
const ELF_INTERPRETER: u32 = 3;
const SETUP_HEADER_OFFSET: u64 = 0x1f1;
const SETUP_HEADER_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
const BZIMAGE_64_BIT_ENTRY: u64 = 0x200;

/// What a kernel file's headers say.
pub(super) struct KernelImage {
    /// The memory that it needs reaches up to here.
    end: u64,
    /// `None` for an ELF file.
    bzimage: Option<setup_header>,
}

impl KernelImage {
    pub fn examine(file: &File) -> Result<Self> {
        let len = file.metadata().map_err(|cause| refuse(&cause.to_string()))?.len();
        let elf = read::<Elf64_Ehdr>(file, 0).filter(|elf| elf.e_ident.starts_with(b"\x7fELF"));
        let setup = read::<setup_header>(file, SETUP_HEADER_OFFSET);
        match (elf, setup.filter(|setup| { setup.header } == SETUP_HEADER_MAGIC)) {
            (Some(elf), _) => Self::examine_elf(file, len, &elf),
            (None, Some(setup)) => Self::examine_bzimage(len, setup),
            (None, None) => Err(refuse("it is neither an ELF file nor a bzImage")),
        }
    }

    fn examine_elf(file: &File, len: u64, elf: &Elf64_Ehdr) -> Result<Self> {
        if elf.e_ident[4] != ELFCLASS64 || elf.e_machine != ELF_X86_64 {
            return Err(refuse("it is not built for x86-64"));
        }
        let header = |n: u16| {
            read(file, elf.e_phoff.checked_add(u64::from(n) * size_of::<Elf64_Phdr>() as u64)?)
        };
        let segments: Option<Vec<Elf64_Phdr>> = (0..elf.e_phnum).map(header).collect();
        let mut segments = segments.ok_or_else(|| refuse("it is cut off"))?;
        if elf.e_type != ELF_EXECUTABLE || segments.iter().any(|s| s.p_type == ELF_INTERPRETER) {
            return Err(refuse("it is a program or a library"));
        }
        segments.retain(|segment| segment.p_type == PT_LOAD && segment.p_memsz > 0);
        let span = |s: &Elf64_Phdr| s.p_paddr..s.p_paddr.saturating_add(s.p_memsz.max(s.p_filesz));
        if segments.iter().any(|s| s.p_offset.saturating_add(s.p_filesz) > len) {
            Err(refuse("it is cut off"))
        } else if segments.iter().any(|segment| segment.p_paddr < layout::KERNEL.0) {
            Err(refuse("it loads below 1 MiB"))
        } else if !segments.iter().any(|segment| span(segment).contains(&elf.e_entry)) {
            Err(refuse("its entry point is not a physical address inside it"))
        } else {
            Ok(Self { end: segments.iter().map(|s| span(s).end).max().unwrap_or(0), bzimage: None })
        }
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
        Ok(Self { end: unpacked.max(layout::KERNEL.0 + len), bzimage: Some(setup) })
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    /// Returns the entry point, and the header to pass to it.
    pub(super) fn load(
        &self,
        memory: &GuestMemoryMmap,
        file: &mut File,
    ) -> Result<(GuestAddress, setup_header)> {
        let loaded = match self.bzimage {
            Some(_) => BzImage::load(memory, Some(layout::KERNEL), file, None),
            None => Elf::load(memory, None, file, Some(layout::KERNEL)),
        };
        let loaded = loaded.map_err(|cause| refuse(&cause.to_string()))?;
        Ok(match loaded.setup_header {
            Some(setup) => (GuestAddress(loaded.kernel_load.0 + BZIMAGE_64_BIT_ENTRY), setup),
            None => {
                let (boot_flag, header) = (0xaa55, SETUP_HEADER_MAGIC);
                (loaded.kernel_load, setup_header { boot_flag, header, ..Default::default() })
            }
        })
    }
}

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
