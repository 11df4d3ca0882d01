//! Reads a binary's settings. For every setting, the flag takes precedence, then its `BERTH_*`
//! variable, then its key in the `--config` file, then the default. Variables and keys are derived
//! from the clap definition.

mod error;
mod file;
#[cfg(test)]
mod tests;

use std::{ffi::OsString, path::PathBuf};

use clap::{Arg, ArgAction, Command, Parser, builder::BoolishValueParser};
pub use clap_complete::Shell;

pub use self::{error::ConfigError, file::ConfigFile};

const CONFIG: &str = "config";
const PREFIX: &str = "BERTH_";

/// Reads the process's settings, or says what is wrong with them and exits with status 2.
/// `tables` names the file's tables, which the binary reads with [`ConfigFile::table`].
pub fn parse<T: Parser>(tables: &[&str]) -> (T, ConfigFile) {
    parse_from(std::env::args_os().collect(), tables).unwrap_or_else(|error| error.exit())
}

pub fn print_completions<T: Parser>(shell: Shell) {
    let mut command = command::<T>();
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, &name, &mut script);
    // For bash, clap_complete 4.6 spells a hyphen in the program's name in two ways, and the
    // script then matches no subcommand.
    let with_separator = |hyphen| name.replace('-', hyphen);
    let script = String::from_utf8_lossy(&script)
        .replace(&with_separator("__subcmd__"), &with_separator("__"));
    // A closed pipe, as with `| head`, is no error.
    let _ = std::io::Write::write_all(&mut std::io::stdout(), script.as_bytes());
}

fn parse_from<T: Parser>(
    arguments: Vec<OsString>,
    tables: &[&str],
) -> Result<(T, ConfigFile), clap::Error> {
    let mut command = command::<T>();
    let mut file = ConfigFile::default();
    // A first, lenient pass finds the file and the subcommand that it applies to.
    let lenient = map_args(command.clone(), without_empty_variable).ignore_errors(true);
    if let Ok(matches) = lenient.try_get_matches_from(&arguments)
        && let Ok(Some(path)) = matches.try_get_one::<PathBuf>(CONFIG)
    {
        file = ConfigFile::read(path)?;
        file.check_keys(&keys(&command), tables)?;
        command = with_defaults_from(&file, command, &matches)?;
    }
    let mut command = map_args(command, without_empty_variable);
    let matches = command.try_get_matches_from_mut(arguments)?;
    Ok((T::from_arg_matches(&matches).map_err(|error| error.format(&mut command))?, file))
}

fn command<T: Parser>() -> Command {
    let config = Arg::new(CONFIG)
        .long(CONFIG)
        .global(true)
        .value_name("FILE")
        .value_parser(clap::value_parser!(PathBuf))
        .help("A TOML file of settings, whose keys are the flags' names");
    map_args(T::command().arg(config), with_variable)
}

fn map_args(command: Command, change: fn(Arg) -> Arg) -> Command {
    command.mut_args(change).mut_subcommands(|subcommand| map_args(subcommand, change))
}

fn with_variable(arg: Arg) -> Arg {
    let variable = match (arg.get_env(), arg.get_long()) {
        (Some(own), _) => own.to_owned(),
        (None, Some(flag)) => format!("{PREFIX}{}", flag.to_uppercase().replace('-', "_")).into(),
        (None, None) => return arg,
    };
    let arg = match arg.get_action() {
        ArgAction::SetTrue => arg.value_parser(BoolishValueParser::new()),
        _ => arg,
    };
    arg.env(variable).hide_env_values(true)
}

/// Treats an empty variable as unset, since that is how Compose and CI systems pass unset ones.
fn without_empty_variable(arg: Arg) -> Arg {
    let value = arg.get_env().and_then(std::env::var_os);
    if value.is_some_and(|value| value.is_empty()) { arg.env(None) } else { arg }
}

/// A flag's key in the file is derived from its variable. So if two subcommands use one flag name
/// for different things, giving one its own variable also gives it its own key.
fn key(arg: &Arg) -> Option<String> {
    let name = arg.get_env()?.to_str()?.strip_prefix(PREFIX)?;
    Some(name.to_lowercase().replace('_', "-")).filter(|key| key != CONFIG)
}

/// The keys of every subcommand, so that one file can serve them all.
fn keys(command: &Command) -> Vec<String> {
    let own = command.get_arguments().filter_map(key);
    own.chain(command.get_subcommands().flat_map(keys)).collect()
}

/// Makes the file's values the defaults of the subcommand being run, so that flags and variables
/// override them.
fn with_defaults_from(
    file: &ConfigFile,
    mut command: Command,
    matches: &clap::ArgMatches,
) -> Result<Command, ConfigError> {
    for arg in command.get_arguments().cloned().collect::<Vec<_>>() {
        if let Some(values) = file.values_for(&arg)? {
            // Hidden, since `--help` would otherwise print a secret.
            let hidden = arg.get_action().takes_values();
            command = command.mut_arg(arg.get_id(), |arg| {
                arg.default_values(values).hide_default_value(hidden).required(false)
            });
        }
    }
    if let Some((name, matches)) = matches.subcommand()
        && let Some(subcommand) = command.find_subcommand_mut(name)
    {
        *subcommand = with_defaults_from(file, std::mem::take(subcommand), matches)?;
    }
    Ok(command)
}
