//! What the benchmarks share: the fronts under test, the load, the meters and the tables.

// Each benchmark compiles all of this, and uses a part.
#![allow(dead_code)]

mod bare;
pub mod checks;
pub mod client;
pub mod event_source;
pub mod front;
pub mod markdown;
pub mod meter;
pub mod node;
pub mod open_loop;
pub mod origin;
pub mod payload;
mod peer;
pub mod sample;
pub mod testbed;
mod tls;
pub mod watches;

use std::env;
use std::path::PathBuf;

use clap::ValueEnum;
use rustix::process::{Resource, getrlimit, setrlimit};

/// Call it first in `main`. It never returns in a process that was started to be a bare relay.
pub async fn prepare() {
    allow_many_open_files();
    bare::serve_if_asked().await;
}

/// Looks on PATH, and in the sbin folder that an ordinary user's PATH lacks.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain([PathBuf::from("/usr/sbin")]);
    folders.map(|dir| dir.join(name)).find(|file| file.is_file())
}

/// The word that selects `choice` on the command line.
pub fn name_of(choice: impl ValueEnum) -> String {
    choice.to_possible_value().unwrap().get_name().to_owned()
}

/// The usual soft limit of 1,024 is too low for us and for the fronts, which inherit ours.
fn allow_many_open_files() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
}
