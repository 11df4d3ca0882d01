//! Saves the database of a killed orchestrator.

use std::fs;
use std::path::Path;
use std::process::Command;

use berth_tests::{Postgres, isolated, run, tool};

/// Closing the database checkpoints its write-ahead log into it.
const EMPTY_SQLITE_TABLES: &str = r#"
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
for (table,) in database.execute("SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE TABLE%'").fetchall():
    if not database.execute(f"SELECT 1 FROM {table}").fetchall():
        print(table)
database.close()
"#;

/// Lines of a dump to drop: those that a newer `pg_dump` writes and an older server or `psql`
/// refuses, and the one with its version.
const UNPORTABLE: [&str; 4] =
    ["\\restrict", "\\unrestrict", "SET transaction_timeout", "-- Dumped"];

/// Returns the tables that have no rows.
pub fn save_sqlite(database: &Path, folder: &Path) -> anyhow::Result<Vec<String>> {
    let empty = run(Command::new("python3").args(["-c", EMPTY_SQLITE_TABLES]).arg(database));
    fs::copy(database, folder.join("berth.db"))?;
    Ok(empty.lines().map(Into::into).collect())
}

/// Returns the tables that have no rows.
pub fn save_postgres(postgres: &Postgres, folder: &Path) -> anyhow::Result<Vec<String>> {
    // Expire the dead replica's leases, even for a reader whose clock is behind this one.
    postgres.query("UPDATE replicas SET expires_at = 1");
    let dump = run(isolated(tool("pg_dump")).args(["--no-owner", "--no-acl", &postgres.url()]));
    let lines = dump.lines().filter(|line| !UNPORTABLE.iter().any(|start| line.starts_with(start)));
    fs::write(folder.join("berth.sql"), Vec::from_iter(lines).join("\n") + "\n")?;

    let tables = postgres.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'");
    let probes = tables
        .lines()
        .map(|table| format!("SELECT '{table}' WHERE NOT EXISTS (SELECT FROM {table})"));
    let empty = postgres.query(&Vec::from_iter(probes).join(" UNION "));
    Ok(empty.lines().map(Into::into).collect())
}
