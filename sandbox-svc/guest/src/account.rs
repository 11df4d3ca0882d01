//! The accounts that programs run under, from the image's `/etc/passwd` and `/etc/group`.

use std::fs::OpenOptions;
use std::io::{self, Read, Write};

use berth_wire::DEFAULT_HOME;
use berth_wire::message::Fault;

use crate::files;

/// Both the default user's id and its group's.
const DEFAULT_ID: u32 = 1000;
const DEFAULT_NAME: &str = "user";
const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";
const MAX_TABLE_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The other groups that it is in.
    pub groups: Vec<u32>,
    pub home: String,
}

impl Account {
    /// Finds `USER` or `USER:GROUP`, each a name or a number. Empty means the default user.
    pub fn find(user: &str) -> Result<Self, Fault> {
        Self::find_in(user, &read_table(PASSWD), &read_table(GROUP))
    }

    pub fn check_allowed(&self, refuse_root: bool) -> Result<(), Fault> {
        if refuse_root && self.uid == 0 {
            let problem = "this service runs nothing as root (--refuse-root); name another user";
            return Err(Fault::invalid("user", problem));
        }
        Ok(())
    }

    fn find_in(user: &str, passwd: &str, groups: &str) -> Result<Self, Fault> {
        if user.is_empty() {
            let name = Self::numbered(DEFAULT_ID, passwd).name;
            return Ok(Self { name, ..Self::unlisted(DEFAULT_ID, passwd) });
        }
        let missing = |kind: &str, name: &str, table: &str| {
            let advice = "add it to the image or its setup, or give a number";
            Fault::invalid("user", format!("{table} has no {kind} '{name}'; {advice}"))
        };
        let (user, group) = match user.split_once(':') {
            Some((user, group)) => (user, Some(group)),
            None => (user, None),
        };
        let named = Self::listed(passwd).find(|account| account.name == user);
        let mut account = match (user.parse(), named) {
            (Ok(uid), _) => Self::numbered(uid, passwd),
            (_, Some(named)) => named,
            _ if user == "root" => Self::unlisted(0, passwd),
            _ if user == DEFAULT_NAME => Self::find_in("", passwd, groups)?,
            _ => return Err(missing("user", user, PASSWD)),
        };
        if let Some(group) = group {
            let gid = rows(groups).find(|row| row[0] == group).map_or(group, |row| row[2]);
            account.gid = gid.parse().map_err(|_| missing("group", group, GROUP))?;
        } else {
            let has_member = |row: &Vec<&str>| row[3].split(',').any(|it| it == account.name);
            let member_of = rows(groups).filter(has_member);
            account.groups = member_of.filter_map(|row| row[2].parse().ok()).collect();
        }
        Ok(account)
    }

    fn listed(passwd: &str) -> impl Iterator<Item = Self> {
        rows(passwd).filter_map(|row| {
            Some(Self {
                name: row[0].into(),
                uid: row[2].parse().ok()?,
                gid: row[3].parse().ok()?,
                groups: Vec::new(),
                home: row.get(5).copied().unwrap_or_default().into(),
            })
        })
    }

    fn numbered(uid: u32, passwd: &str) -> Self {
        let listed = Self::listed(passwd).find(|account| account.uid == uid);
        listed.unwrap_or_else(|| Self::unlisted(uid, passwd))
    }

    fn unlisted(uid: u32, passwd: &str) -> Self {
        let (name, home) = match uid {
            0 => ("root".into(), "/root"),
            _ if Self::listed(passwd).any(|it| it.name == DEFAULT_NAME) => {
                (format!("{DEFAULT_NAME}{uid}"), DEFAULT_HOME)
            }
            _ => (DEFAULT_NAME.into(), DEFAULT_HOME),
        };
        Self { name, uid, gid: uid, groups: Vec::new(), home: home.into() }
    }

    /// Adds the user and its group to the tables that lack them.
    pub fn register(&self) -> io::Result<()> {
        let Self { name, uid, gid, home, .. } = self;
        add_row(PASSWD, *uid, &format!("{name}:x:{uid}:{gid}::{home}:/bin/sh"))?;
        add_row(GROUP, *gid, &format!("{name}:x:{gid}:"))
    }
}

/// Each has at least four fields, and the third is an id.
fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| Vec::from_iter(line.split(':'))).filter(|row| row.len() >= 4)
}

fn read_table(path: &str) -> String {
    let mut table = Vec::new();
    let _ = files::open(path.as_ref(), OpenOptions::new().read(true))
        .and_then(|file| file.take(MAX_TABLE_BYTES).read_to_end(&mut table));
    String::from_utf8_lossy(&table).into()
}

fn add_row(path: &str, id: u32, row: &str) -> io::Result<()> {
    let table = read_table(path);
    if rows(&table).any(|row| row[2].parse() == Ok(id)) {
        return Ok(());
    }
    let mut file = files::open(path.as_ref(), OpenOptions::new().append(true).create(true))?;
    let separator = if table.is_empty() || table.ends_with('\n') { "" } else { "\n" };
    writeln!(file, "{separator}{row}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(user: &str) -> String {
        let passwd = "# note\nnode:x:1000:100::/home/node:/bin/sh\r\nuser:x:7:7::/srv:\nbad:x:y:1";
        match Account::find_in(user, passwd, "staff:x:50:other,node\nusers:x:100:") {
            Ok(it) => format!("{} {}:{} {:?} {}", it.name, it.uid, it.gid, it.groups, it.home),
            Err(fault) => fault.message.split(';').next().unwrap().into(),
        }
    }

    #[test]
    fn a_user_is_a_name_or_a_number_with_an_optional_group() {
        for (user, expected) in [
            ("", "node 1000:1000 [] /home/user"),
            ("node", "node 1000:100 [50] /home/node"),
            ("1000", "node 1000:100 [50] /home/node"),
            ("node:staff", "node 1000:50 [] /home/node"),
            ("root", "root 0:0 [] /root"),
            ("4242:9", "user4242 4242:9 [] /home/user"),
            ("bad", "/etc/passwd has no user 'bad'"),
            ("node:wheel", "/etc/group has no group 'wheel'"),
        ] {
            assert_eq!(find(user), expected, "{user}");
        }
    }
}
