//! One-shot commands. Each is a process of its own, so any number can run at once, as any user.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::Command;

use berth_wire::message::{ExecutionResult, Fault, OneShot};
use tokio::io::AsyncWriteExt;

use super::command::{Launch, chdir_error, with_functions};
use super::cwd::cannot_enter;
use super::supervise::{input_pipe, supervise};
use crate::account::Account;
use crate::environment::StartUp;
use crate::execution::{Capture, Execution, WorkResult};
use crate::interpreter::Language;
use crate::scratch::Scratch;
use crate::{Guest, container};

/// The statuses that shells use for these.
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

pub async fn run(guest: &Guest, execution: &Execution, request: OneShot) -> WorkResult {
    let account = account(&request.user)?;
    account.check_allowed(guest.refuse_root.get())?;
    let (mut command, _scratch) = command(guest, execution, &account, &request).await?;
    let capture = Capture::attach(&mut command, &account).map_err(cannot_start)?;
    let mut input = None;
    if !request.stdin.is_empty() {
        input = Some(input_pipe(&mut command, &account).map_err(cannot_start)?);
    }

    let before = guest.limits.counts();
    let program = command.get_program().to_string_lossy().into_owned();
    let child = match guest.children.spawn(command) {
        Ok(child) => child,
        Err(error) => return not_started(execution, &request, &program, error),
    };
    let feed = async {
        if let Some(mut pipe) = input {
            let _ = pipe.write_all(&request.stdin).await;
        }
        std::future::pending().await
    };
    let exit_code = tokio::select! {
        exit_code = supervise(execution, &child, capture) => exit_code,
        never = feed => never,
    };
    let mut result = ExecutionResult { exit_code, ..ExecutionResult::default() };
    result.set_exceeded(guest.limits.exceeded_since(before));
    Ok(result.into())
}

fn account(user: &str) -> Result<Account, Fault> {
    let own = container::user();
    if user.is_empty() {
        return Ok(container::user_with_current_groups());
    }
    let account = Account::find(user)?;
    container::admit(&account);
    if account.uid == own.uid {
        return Ok(Account { home: own.home.clone(), ..account });
    }
    Ok(account)
}

/// The command, and any files that must outlive it.
async fn command(
    guest: &Guest,
    execution: &Execution,
    account: &Account,
    request: &OneShot,
) -> Result<(Command, Option<Scratch>), Fault> {
    let mut variables = guest.environment.variables(account);
    let mut scratch = None;
    let argv = if request.argv.is_empty() {
        let start_up = guest.environment.start_up.get_for(guest, account).await;
        if start_up.has_failed {
            execution.write_error(StartUp::WARNING);
        }
        variables.clone_from(&start_up.variables);
        let scratch = scratch.insert(Scratch::for_account(account).map_err(cannot_start)?);
        let source = with_functions(scratch, &start_up, &request.command).map_err(cannot_start)?;
        let (language, shell) = Language::shell()?;
        &vec![shell.to_string_lossy().into(), "-c".into(), source, language.program().into()]
    } else {
        &request.argv
    };
    variables.extend(request.env.iter().map(|(name, value)| (name.into(), value.into())));
    let cwd = (!request.cwd.is_empty()).then(|| Path::new(&request.cwd));
    let launch = Launch { account, variables: &variables, cwd, tag: Some(execution.tag) };
    let mut command = launch.command(guest, &argv[0]).map_err(cannot_start)?;
    command.args(&argv[1..]);
    Ok((command, scratch))
}

/// A program that cannot be run has a result, as it would in a shell.
fn not_started(
    execution: &Execution,
    request: &OneShot,
    program: &str,
    error: io::Error,
) -> WorkResult {
    if let Some(error) = chdir_error(&error) {
        return Err(cannot_enter(&request.cwd, &error));
    }
    let exit_code = match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::OutOfMemory => return Err(cannot_start(error)),
        ErrorKind::NotFound => NOT_FOUND,
        _ => CANNOT_RUN,
    };
    execution.write_error(&format!("{program}: {error}\n"));
    Ok(ExecutionResult { exit_code, ..ExecutionResult::default() }.into())
}

fn cannot_start(error: io::Error) -> Fault {
    Fault::io("cannot start the command", &error)
}
