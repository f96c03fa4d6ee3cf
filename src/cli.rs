//! The command line.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use crate::app;
use crate::config::{Config, Flags};
use crate::net::resolver;

/// A node-local load balancer for the Kubernetes API
#[derive(Parser)]
#[command(name = "apilane", version)]
enum Command {
    /// Serve until SIGTERM
    Run(app::Options),
    /// Load the configuration and its keys, and report the first mistake
    Check(Flags),
}

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    resolver::use_hosts_file_and_dns();
    let outcome = match Command::parse() {
        Command::Run(options) => app::run(options),
        Command::Check(flags) => Config::load(&flags)
            .map(|config| summarise(&config))
            .map(|()| ExitCode::SUCCESS)
            .map_err(Into::into),
    };
    match outcome {
        Ok(code) => code,
        Err(error) => {
            let _ = writeln!(io::stderr(), "apilane: {error}");
            ExitCode::FAILURE
        }
    }
}

fn summarise(config: &Config) {
    let listeners = config
        .listeners
        .iter()
        .map(|at| format!("listen {} ({})\n", at.address.value, at.mode.name()));
    let backends = config.backends.iter().map(|backend| format!("backend {backend}\n"));
    let lines: String =
        listeners.chain([format!("admin {}\n", config.admin.value)]).chain(backends).collect();
    let _ = writeln!(io::stdout(), "{lines}ok");
}
