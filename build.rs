//! Has the linker put the functions that the proxy really runs side by side.
//!
//! Linux maps a program 64 KiB at a time. Scattered among the operators' commands and the unused
//! parts of libraries, a quarter of the code would keep nearly all of it resident.

use std::path::Path;
use std::{env, fs, io};

const ORDER: &str = "packaging/functions.order";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={ORDER}");
    let variable = |name| env::var(name).unwrap_or_default();
    // GNU ld and lld take such a script, but not every linker does.
    let flags = variable("CARGO_ENCODED_RUSTFLAGS");
    let other_linker =
        flags.contains("fuse-ld") || flags.contains("linker") || env::var("RUSTC_LINKER").is_ok();
    if variable("PROFILE") != "release" || other_linker {
        return Ok(());
    }
    let order = fs::read_to_string(ORDER)?;
    let names = order.lines().filter(|line| !line.starts_with('#'));
    let sections: String =
        names.map(|name| format!(".text.{name} .text.unlikely.{name}\n")).collect();
    let script = Path::new(&variable("OUT_DIR")).join("order.ld");
    fs::write(
        &script,
        format!("SECTIONS {{ .text.used : {{ *({sections}) }} }} INSERT BEFORE .text;"),
    )?;
    println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    Ok(())
}
