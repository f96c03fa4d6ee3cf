//! `incidents.json` in `state_dir`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::Value;

use crate::disk;
use crate::status::incident::Incidents;

/// `None` if there is no such file.
pub fn read(folder: &Path) -> Result<Option<Incidents>, String> {
    let path = folder.join(NAME);
    let parsed = match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| error.to_string()).and_then(|text| parse(&text)),
    };
    parsed.map(Some).map_err(|why| format!("{}: {why}", path.display()))
}

pub fn text(document: &Incidents) -> String {
    serde_json::to_string_pretty(document).expect("an incident is plain data") + "\n"
}

pub fn write(folder: &Path, text: &str) -> Result<(), String> {
    let path = folder.join(NAME);
    let write = || {
        fs::create_dir_all(folder)?;
        disk::replace(&path, text.as_bytes(), 0o644, None)
    };
    write().map_err(|error| {
        format!("cannot write {}: {}: check state_dir", path.display(), error.kind())
    })
}

/// Keeps a file that cannot be read from being overwritten, since a later version may have written it.
pub fn set_aside(folder: &Path) -> io::Result<PathBuf> {
    let aside = folder.join(NAME).with_added_extension("unread");
    fs::rename(folder.join(NAME), &aside).map(|()| aside)
}

fn parse(text: &str) -> Result<Incidents, String> {
    let damaged = |error| format!("it is damaged: {error}");
    let document: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(damaged)?;
    match document["format"].as_u64() {
        Some(format) if format != u64::from(Incidents::FORMAT) => {
            Err(format!("it has format {format}, and this version reads {}", Incidents::FORMAT))
        }
        _ => serde_json::from_value(document).map_err(damaged),
    }
}

const NAME: &str = "incidents.json";
