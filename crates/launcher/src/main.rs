//! Runs one bash command for the dispatcher, and answers for every process that it starts.
//!
//! The launcher stays outside the confinement, as the parent of the shell and of its orphans. It
//! exits once they have all ended, and ends them when the dispatcher asks or dies. The command
//! inherits the launcher's standard streams, folder and environment.

#[cfg_attr(not(target_os = "linux"), path = "confine_unsupported.rs")]
mod confine;
mod control;
mod descendants;
mod options;
mod shell;
mod supervisor;
mod tree;

use std::process::ExitCode;

use control::Report;
use options::Options;

fn main() -> ExitCode {
    let options = match Options::from_arguments() {
        Ok(options) => options,
        Err(error) => {
            eprintln!("toolwave-launcher: {error}\n{}", options::USAGE);
            return ExitCode::from(2);
        }
    };
    let control = &options.control;
    match supervisor::run(&options) {
        Ok(()) => {
            control.report(Report::Empty);
            ExitCode::SUCCESS
        }
        Err(error) => {
            control.report(Report::Failed(&error));
            ExitCode::FAILURE
        }
    }
}
