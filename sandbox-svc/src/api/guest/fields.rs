//! Checks and converts the fields that several requests share. Each error names its field.

use std::time::Duration;

use berth_shared::id::ClientId;
use berth_shared::{duration, page, status};
use berth_wire::message::Page;
use tonic::{Code, Status};

use crate::link::{Link, absolute};

const MAX_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// Linux's own limit.
const MAX_PATH_BYTES: usize = 4095;

/// Checks the execution's id or generates one, and checks that the guest is still on `boot_id`.
pub fn execution_id(link: &Link, id: &str, boot_id: &str) -> Result<String, Status> {
    let id = ClientId::optional("execution_id", id)?.unwrap_or_else(ClientId::generate);
    check_boot(link, boot_id)?;
    Ok(id.into())
}

pub fn check_boot(link: &Link, boot_id: &str) -> Result<(), Status> {
    if boot_id.is_empty() || boot_id == link.boot_id() {
        return Ok(());
    }
    let problem = "the sandbox has restarted since that boot, and nothing was started";
    Err(status::with_reason(Code::FailedPrecondition, berth_shared::reason::BOOT_MISMATCH, problem))
}

/// Checks the name of a shell or interpreter. An empty name selects the default one.
pub fn name(field: &str, name: &str) -> Result<String, Status> {
    Ok(ClientId::optional(field, name)?.map(String::from).unwrap_or_default())
}

pub fn timeout_ms(timeout: Option<prost_types::Duration>) -> Result<Option<u64>, Status> {
    let timeout = duration::positive("timeout", timeout, MAX_TIMEOUT)?;
    Ok(timeout.map(|timeout| timeout.as_nanos().div_ceil(1_000_000) as u64))
}

/// Checks text for a program or the kernel, neither of which accepts a NUL.
pub fn text(field: &str, text: String, max_bytes: usize) -> Result<String, Status> {
    if text.len() > max_bytes {
        let problem = format!("it has {} bytes, and the limit is {max_bytes}", text.len());
        return Err(status::invalid(field, problem));
    }
    if text.contains('\0') {
        return Err(status::invalid(field, "it contains a NUL character; remove or escape that"));
    }
    Ok(text)
}

pub fn required(field: &str, value: String) -> Result<String, Status> {
    if value.is_empty() { Err(status::invalid(field, "it is required")) } else { Ok(value) }
}

pub fn path(link: &Link, field: &str, path: String) -> Result<String, Status> {
    folder(link, field, required(field, path)?)
}

/// Like [`path`], but an empty one means the work folder.
pub fn folder(link: &Link, field: &str, path: String) -> Result<String, Status> {
    Ok(absolute(link.layout(), &text(field, path, MAX_PATH_BYTES)?))
}

/// The directory for one command. Empty stays empty, and means the shell's own.
pub fn cwd(link: &Link, path: String) -> Result<String, Status> {
    if path.is_empty() {
        return Ok(path);
    }
    if !link.takes_cwd() {
        let problem = "an older Berth started this sandbox; use `cd`, or park the sandbox first";
        return Err(status::invalid("cwd", problem));
    }
    folder(link, "cwd", path)
}

pub fn count(field: &str, value: i64) -> Result<u64, Status> {
    value.try_into().map_err(|_| status::invalid(field, format!("{value} is negative")))
}

/// The page to ask the guest for, and the size to return. One extra item is requested, to learn
/// whether more follow.
pub fn page(page_size: i32, page_token: &str) -> Result<(Page, usize), Status> {
    let size = page::size(page_size)?;
    Ok((Page { after: page::cursor(page_token)?.unwrap_or_default(), size: size as u32 + 1 }, size))
}
