//! The ACPI tables of a hardware-reduced PC: its CPUs, its devices and how to power off.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};

use crate::devices::SOFT_OFF;
use crate::layout;

const OEM: [u8; 6] = *b"MVM   ";
const OEM_TABLE: [u8; 8] = *b"MICROVM ";
const OEM_REVISION: u32 = 1;

/// Builds all tables, as the bytes that belong at `layout::ACPI`.
pub(super) fn tables(cpus: u8, devices: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = layout::ACPI.0 + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = place(&dsdt(devices));
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, OEM_REVISION);
    xsdt.add_entry(place(&fadt(dsdt)));
    xsdt.add_entry(place(&madt(cpus)));
    let mut root = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn dsdt(devices: &[u8]) -> Sdt {
    const HEADER_LEN: u32 = 36;
    let mut body = devices.to_vec();
    aml::Name::new("_S5_".into(), &aml::Package::new(vec![&SOFT_OFF])).to_aml_bytes(&mut body);
    let mut table = Sdt::new(*b"DSDT", HEADER_LEN, 6, OEM, OEM_TABLE, OEM_REVISION);
    table.append_slice(&body);
    table
}

fn fadt(dsdt: u64) -> impl Aml {
    // With the 8042's bit clear, Linux probes only a keyboard that the DSDT lists.
    const NO_VGA: u16 = 1 << 2;
    const NO_CMOS_CLOCK: u16 = 1 << 5;
    let port = layout::SLEEP_PORT.into();
    let sleep = GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port);
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, OEM_REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    (fadt.sleep_control_reg, fadt.sleep_status_reg) = (sleep, sleep);
    fadt.finalize()
}

fn madt(cpus: u8) -> MADT {
    let lapic = LocalInterruptController::Address(layout::LAPIC);
    let mut madt = MADT::new(OEM, OEM_TABLE, OEM_REVISION, lapic);
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IOAPIC, 0));
    madt
}
