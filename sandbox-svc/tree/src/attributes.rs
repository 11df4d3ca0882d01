//! Extended attributes: the user's own, access control lists and file capabilities. Others belong
//! to the host's security module or storage driver, and are left alone.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::Path;

use prost::Message;
use rustix::fs::{
    XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr, lgetxattr, llistxattr,
};
use rustix::io::Errno;

/// The most that one file's attributes may take together.
const MAX_BYTES: usize = 96 << 10;
const USUAL_BYTES: usize = 1 << 10;
/// The kernel's limit on a value, and on a list of names.
const LARGEST_BYTES: usize = 64 << 10;

const SAVED: [&str; 3] = ["user.", "system.posix_acl_", "security.capability"];
const DRIVERS: [&str; 3] = ["user.overlay.", "user.fuseoverlayfs.", "user.containers."];

/// Snapshots store this message, so its tags are permanent.
#[derive(Message)]
struct Attributes {
    /// Sorted by name.
    #[prost(message, repeated, tag = "1")]
    all: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(bytes, tag = "1")]
    name: Vec<u8>,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

/// Empty for a file that has none.
pub fn read(file: BorrowedFd<'_>) -> Result<Vec<u8>, Errno> {
    let names = names(|buffer| flistxattr(file, buffer))?;
    encode(names, |name, buffer| fgetxattr(file, name, buffer))
}

/// Like [`read`], for a named pipe, since opening one would wake its writers.
pub fn read_unopened(path: &Path) -> Result<Vec<u8>, Errno> {
    let names = names(|buffer| llistxattr(path, buffer))?;
    encode(names, |name, buffer| lgetxattr(path, name, buffer))
}

fn encode(
    names: Vec<Vec<u8>>,
    get: impl Fn(&[u8], &mut [u8]) -> Result<usize, Errno>,
) -> Result<Vec<u8>, Errno> {
    let mut values = BTreeMap::new();
    for name in names {
        match sized(|buffer| get(&name, buffer)) {
            Err(Errno::NODATA) => {}
            value => _ = values.insert(name, value?),
        }
    }
    let all = values.into_iter().map(|(name, value)| Attribute { name, value }).collect();
    let encoded = Attributes { all }.encode_to_vec();
    if encoded.len() > MAX_BYTES { Err(Errno::OVERFLOW) } else { Ok(encoded) }
}

/// Makes the file's attributes exactly these. Even a new file may have some, from its directory's
/// default access control list.
pub fn write(file: BorrowedFd<'_>, encoded: &[u8]) -> Result<(), Errno> {
    let Attributes { all } = Attributes::decode(encoded).map_err(|_| Errno::BADMSG)?;
    for name in names(|buffer| flistxattr(file, buffer))? {
        if all.iter().all(|wanted| wanted.name != name) {
            fremovexattr(file, &name[..])?;
        }
    }
    all.iter().try_for_each(|it| fsetxattr(file, &it.name[..], &it.value, XattrFlags::empty()))
}

fn names(list: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> Result<Vec<Vec<u8>>, Errno> {
    let list = match sized(list) {
        Err(Errno::NOTSUP) => Vec::new(),
        list => list?,
    };
    let is_among = |name: &[u8], prefixes: [&str; 3]| {
        prefixes.iter().any(|it| name.starts_with(it.as_bytes()))
    };
    let names = list.split(|&byte| byte == 0);
    let saved = names.filter(|name| is_among(name, SAVED) && !is_among(name, DRIVERS));
    Ok(saved.map(Vec::from).collect())
}

/// Makes a call that fills a buffer. Asking for the size first would be simpler, but fuse-overlayfs
/// answers that with zero.
fn sized(call: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> Result<Vec<u8>, Errno> {
    let fill = |capacity| {
        let mut buffer = vec![0; capacity];
        let length = call(&mut buffer)?;
        Ok(buffer[..length].to_vec())
    };
    match fill(USUAL_BYTES) {
        Err(Errno::RANGE) => fill(LARGEST_BYTES),
        filled => filled,
    }
}
