//! The RPCs that a guest carries out: commands, Python, background processes, terminals, ports
//! and files.
//!
//! Each handler is given the sandbox's link. It checks the rest of the request, makes one call to
//! the guest, and converts the answer to the API's types. None of them calls the backend.

mod duplex;
mod execution;
mod fields;
mod files;
mod one_shot;
mod output;
mod ports;
mod processes;
mod project;
mod results;
mod search;
mod terminals;
#[cfg(test)]
mod tests;
mod transfer;

pub use execution::{cancel_execution, exec, run_python, stream_execution};
pub use files::{edit_file, list_files, move_file, read_file, remove_file, stat_file, write_file};
pub use output::condense_output;
pub use ports::{forward_port, list_ports};
pub use processes::{list_processes, signal_process, start_process, write_process_input};
pub use project::read_project_files;
pub use search::{glob, grep};
pub use terminals::{attach_terminal, close_terminal, list_terminals};
pub use transfer::{download, upload};
