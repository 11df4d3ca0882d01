//! Makes a consistent copy of a database that is in use.
//!
//! It runs no migration and changes nothing in the original, so it works on any version's database.

use std::io::ErrorKind;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use sqlx::{AnyConnection, Connection, Executor};
use url::{Url, form_urlencoded};

use super::{Dialect, sqlite};

/// A database to back up.
pub struct Source(Dialect);

impl Source {
    pub fn new(url: &str) -> anyhow::Result<Self> {
        Dialect::parse(url).map(Self)
    }

    pub fn describe(&self) -> String {
        self.0.describe()
    }

    pub fn sqlite_path(&self) -> Option<&Path> {
        match &self.0 {
            Dialect::Sqlite { path } => Some(path),
            Dialect::Postgres { .. } => None,
        }
    }

    /// Writes the backup to `file`, which must exist and be empty.
    pub async fn copy_to(&self, file: &Path) -> anyhow::Result<()> {
        match &self.0 {
            Dialect::Sqlite { path } => copy_sqlite(path, file).await,
            Dialect::Postgres { url } => dump_postgres(url, file).await,
        }
    }
}

async fn copy_sqlite(database: &Path, file: &Path) -> anyhow::Result<()> {
    ensure!(database.is_file(), "there is no such database; check --database");
    sqlx::any::install_default_drivers();
    let mut connection = AnyConnection::connect(&sqlite::url(database)?).await?;
    let copied = async {
        connection.execute("PRAGMA busy_timeout = 5000").await?;
        let sessions = connection.execute("SELECT 1 FROM sessions LIMIT 1").await;
        sessions.context("it cannot be read as Berth's database; check --database")?;
        let file = file.to_str().context("the backup's path is not UTF-8")?;
        sqlx::query("VACUUM INTO $1").bind(file).execute(&mut connection).await?;
        Ok(())
    };
    let copied = copied.await;
    // If the server stopped during the copy, closing the last connection empties the WAL.
    connection.close().await?;
    copied
}

async fn dump_postgres(url: &str, file: &Path) -> anyhow::Result<()> {
    let (url, password) = without_password(Url::parse(url).context("--database is not a URL")?);
    let mut dump = tokio::process::Command::new("pg_dump");
    dump.args(["--format=custom", "--no-password", "--dbname", url.as_str(), "--file"]).arg(file);
    // The password goes in the environment because any local user can read a program's arguments.
    dump.envs(password.map(|password| ("PGPASSWORD", password)));
    let output = match dump.stdin(Stdio::null()).kill_on_drop(true).output().await {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!(
            "pg_dump is not installed here. Install PostgreSQL's client programs, or run this where they are: pg_dump --format=custom --file=FILE '{url}'"
        ),
        output => output.context("cannot run pg_dump")?,
    };
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn without_password(mut url: Url) -> (Url, Option<String>) {
    let decode = |text: &str| {
        let pair = format!("={}", text.replace('+', "%2B").replace('&', "%26"));
        String::from_iter(form_urlencoded::parse(pair.as_bytes()).map(|(_, value)| value))
    };
    let mut password = url.password().map(decode);
    let _has_no_host = url.set_password(None);
    let query = url.query().unwrap_or_default().to_owned();
    let mut kept = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.strip_prefix("password=") {
            Some(value) => password = Some(decode(value)),
            None => kept.push(pair),
        }
    }
    url.set_query((!kept.is_empty()).then(|| kept.join("&")).as_deref());
    (url, password)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_decoded_and_taken_out_of_the_url() {
        for (given, url, password) in [
            ("postgres://u@h/d", "postgres://u@h/d", None),
            ("postgres://u:a%40+b&c=@h/d", "postgres://u@h/d", Some("a@+b&c=")),
            ("postgres://u@h/d?password=p&port=1", "postgres://u@h/d?port=1", Some("p")),
        ] {
            let found = without_password(Url::parse(given).unwrap());
            assert_eq!((found.0.as_str(), found.1.as_deref()), (url, password));
        }
    }
}
