//! Whether `berth keys` works on the database or through a server.

use anyhow::{Result, ensure};
use berth_cli::Connection;
use clap::parser::ValueSource;
use clap::{ArgMatches, Command, FromArgMatches};

use crate::commands::database::DatabaseArgs;

/// The flags of both. It is not derived, because the choice depends on where their values came from.
pub struct Target {
    pub database: DatabaseArgs,
    pub connection: Connection,
    database_source: Option<ValueSource>,
    server_source: Option<ValueSource>,
}

impl Target {
    /// `BERTH_SERVER` is often set for the client commands, so it counts only if there is no database.
    pub fn is_server(&self) -> Result<bool> {
        match self.server_source {
            Some(ValueSource::CommandLine) => {
                let has_both = self.database_source == Some(ValueSource::CommandLine);
                ensure!(!has_both, "give either --server or --database");
                Ok(true)
            }
            Some(ValueSource::EnvVariable) => Ok(self.database_source
                == Some(ValueSource::DefaultValue)
                && self.database.is_missing_default()),
            _ => Ok(false),
        }
    }
}

impl clap::Args for Target {
    fn augment_args(command: Command) -> Command {
        let command = DatabaseArgs::augment_args(command);
        Connection::augment_args(command.mut_arg("database", |arg| arg.global(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Target {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self {
            database: DatabaseArgs::from_arg_matches(matches)?,
            connection: Connection::from_arg_matches(matches)?,
            database_source: matches.value_source("database"),
            server_source: matches.value_source("server"),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
