//! Checks a command that is to run in a process of its own.

use berth_api::sandbox::v1::ExecRequest;
use berth_shared::spec::{self, at_most};
use berth_shared::status::invalid;
use berth_wire::message::OneShot;
use tonic::Status;

use super::fields;
use super::processes::MAX_COMMAND_BYTES;
use crate::api::spec::variables;
use crate::link::Link;

// The kernel passes a program at most 128 KiB in one argument, and usually 2 MiB in all.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;
const MAX_ALL_ARGUMENTS_BYTES: usize = 2 << 20;
const MAX_ARGUMENTS: usize = 100_000;

pub fn is_asked_for(request: &ExecRequest) -> bool {
    !request.argv.is_empty() || !request.env.is_empty() || !request.user.is_empty()
}

pub fn check(link: &Link, request: ExecRequest) -> Result<OneShot, Status> {
    for (field, is_set) in [
        ("shell", !request.shell.is_empty()),
        ("restart", request.restart),
        ("take_over", request.take_over),
    ] {
        if is_set {
            return Err(invalid(field, "a command with argv, env or user has no persistent shell"));
        }
    }
    if !request.argv.is_empty() && !request.command.is_empty() {
        return Err(invalid("argv", "set either argv or command"));
    }
    if request.argv.first().is_some_and(String::is_empty) {
        return Err(invalid("argv[0]", "it must name a program"));
    }
    if !link.has_layer() {
        let problem = "an older Berth started this sandbox; park it to use argv, env or user";
        return Err(Status::failed_precondition(problem));
    }
    at_most("argv", request.argv.len(), MAX_ARGUMENTS, "entries")?;
    let bytes = request.argv.iter().map(String::len).sum();
    at_most("argv", bytes, MAX_ALL_ARGUMENTS_BYTES, "bytes")?;
    let checked = |(index, text)| fields::text(&format!("argv[{index}]"), text, MAX_ARGUMENT_BYTES);
    Ok(OneShot {
        argv: request.argv.into_iter().enumerate().map(checked).collect::<Result<_, _>>()?,
        command: fields::text("command", request.command, MAX_COMMAND_BYTES)?,
        cwd: fields::cwd(link, request.cwd)?,
        env: variables("env", request.env)?,
        user: spec::user(&request.user)?,
        stdin: request.stdin,
    })
}
