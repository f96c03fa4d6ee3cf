//! What both benchmarks need: the fronts under test, and a way to print tables.

pub mod front;
pub mod markdown;
mod peer;

use std::env;
use std::path::PathBuf;

use clap::ValueEnum;
use rustix::process::{Resource, getrlimit, setrlimit};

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
pub fn allow_many_open_files() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
}
