//! Prepares the container for its user, once in each boot, and holds the result: who the user is,
//! and where its work folder and home are.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use berth_tree::{Layer, VOLUMES};
use berth_wire::message::{Fault, Layout, Settings, Start};
use berth_wire::{DEFAULT_HOME, DEFAULT_WORKDIR};
use nix::unistd::{Gid, setgroups};
use walkdir::WalkDir;

use crate::account::Account;

/// A work folder here is not the project's alone, so it keeps its owners.
const SYSTEM_FOLDERS: [&str; 9] =
    ["/", "/home", "/opt", "/root", "/run", "/usr", "/usr/local", "/var", "/var/lib"];
const SYSTEM_TREES: [&str; 8] =
    ["/bin", "/etc", "/lib", "/sbin", "/usr/bin", "/usr/lib", "/usr/local/bin", "/usr/sbin"];
/// For what clients give to a sandbox and take from it, apart from the work. Parents come first.
const EXCHANGE_FOLDERS: [&str; 4] =
    ["/mnt/memory", "/mnt/session", "/mnt/session/outputs", "/mnt/session/uploads"];
/// What accounts that are not meant to log in have for a home.
const NO_HOME: [&str; 3] = ["/", "/nonexistent", "/dev/null"];

/// The mode of `/`, with no permission for its group. [`prepare_files`] says why.
const ROOT_MODE: u32 = 0o705;
const WRITE: u32 = 0o2;
const SEARCH: u32 = 0o1;

static CONTAINER: OnceLock<Container> = OnceLock::new();

pub struct Container {
    pub user: Account,
    /// As the sandbox was created with it.
    user_name: String,
    pub layout: Layout,
    pub layer: Layer,
}

/// `None` until the service's first call, which prepares it.
pub fn prepared() -> Option<&'static Container> {
    CONTAINER.get()
}

pub fn get() -> &'static Container {
    CONTAINER.get().expect("no call is served before the container is prepared")
}

pub fn user() -> &'static Account {
    &get().user
}

/// Like a new login, a new program gets the groups that the user has joined since the boot.
pub fn user_with_current_groups() -> Account {
    let Container { user, user_name, .. } = get();
    // These have the same rights in any group, or are given none.
    if user.uid == 0 || user_name.is_empty() {
        return user.clone();
    }
    let now = Account::find(user_name).map_or(user.groups.clone(), |it| it.groups);
    let account = Account { groups: now, ..user.clone() };
    admit(&account);
    account
}

pub fn workdir() -> &'static Path {
    Path::new(prepared().map_or(DEFAULT_WORKDIR, |container| &container.layout.workdir))
}

pub fn prepare(settings: &Settings) -> Result<(), Fault> {
    let mut user = Account::find(&settings.user)?;
    user.check_allowed(settings.refuse_root)?;
    if !can_be_home(&user) {
        user.home = DEFAULT_HOME.into();
    }
    let workdir = if settings.workdir.is_empty() { DEFAULT_WORKDIR } else { &settings.workdir };
    let failed = |error| Fault::io("cannot prepare the container", &error);
    let layer = match settings.start() {
        Start::SameContainer => Layer::resume(),
        start => {
            let (layer, prepared) =
                Layer::begin(|| prepare_files(&user, workdir, start)).map_err(failed)?;
            prepared.map(|()| layer)?
        }
    };
    setgroups(&Vec::from_iter(user.groups.iter().copied().map(Gid::from_raw)))
        .map_err(|error| failed(error.into()))?;
    let layout = Layout {
        has_work: fs::read_dir(workdir).is_ok_and(|mut entries| entries.next().is_some()),
        workdir: real_path(workdir),
        home: real_path(&user.home),
        image_volumes: berth_tree::image_volumes().map_err(failed)?.join(&0),
    };
    let user_name = settings.user.clone();
    CONTAINER.get_or_init(|| Container { user, user_name, layout, layer });
    Ok(())
}

fn prepare_files(user: &Account, workdir: &str, start: Start) -> Result<(), Fault> {
    // Ignore failure: a user without a name is inconvenient, but no reason to refuse an image with
    // an unusual /etc.
    let _ = user.register();
    if fs::create_dir("/tmp").is_ok() {
        let _ = fs::set_permissions("/tmp", Permissions::from_mode(0o1777));
    }
    // The kernel checks a file's ACL only if its group has permissions. On fuse-overlayfs, checking
    // the ACL of `/` costs a call to the daemon for every absolute path that the user opens.
    if user.uid != 0 {
        let _ = fs::set_permissions("/", Permissions::from_mode(ROOT_MODE));
        admit(user);
    }
    // An image that uses these names for something else is no reason to refuse it.
    for folder in EXCHANGE_FOLDERS.map(Path::new) {
        // The user can put a link here, and would then be given whatever it points at.
        if !folder.is_symlink() {
            let _ = give(folder, user);
        }
    }
    // After the first boot, the volumes' owners are the user's business.
    let is_new =
        |path: &str| start == Start::NewFiles || !berth_tree::is_in_volumes(path.as_bytes());
    let folders = VOLUMES.map(|volume| ("image", volume)).into_iter();
    for (field, path) in folders.chain([("user", &user.home[..]), ("workdir", workdir)]) {
        if is_new(path) {
            give(Path::new(path), user).map_err(|error| {
                Fault::invalid(
                    field,
                    format!("{path} cannot be made a folder of the user's: {error}"),
                )
            })?;
        }
    }
    if is_new(workdir) { check_reachable(workdir, user) } else { Ok(()) }
}

/// Commands would otherwise start in `/`.
fn check_reachable(workdir: &str, user: &Account) -> Result<(), Fault> {
    let real = fs::canonicalize(workdir).unwrap_or_default();
    let is_shut = |folder: &&Path| folder.metadata().is_ok_and(|it| !permits(user, &it, SEARCH));
    let Some(shut) = real.ancestors().filter(is_shut).last() else { return Ok(()) };
    let (name, shut) = (&user.name, shut.display());
    let advice = "set user to root, or change that folder's mode in the setup";
    Err(Fault::invalid("workdir", format!("the user '{name}' cannot enter {shut}; {advice}")))
}

/// Lets a member of root's group search `/`.
pub fn admit(account: &Account) {
    let is_member = account.gid == 0 || account.groups.contains(&0);
    let is_shut_out = || fs::metadata("/").is_ok_and(|root| root.mode() & 0o777 == ROOT_MODE);
    if account.uid != 0 && is_member && is_shut_out() {
        let _ = fs::set_permissions("/", Permissions::from_mode(0o755));
    }
}

/// A home that does not exist is created. One that the user cannot write in belongs to something
/// else, as `/var/www` does.
fn can_be_home(user: &Account) -> bool {
    let is_usable = |folder: fs::Metadata| folder.is_dir() && permits(user, &folder, WRITE);
    user.home.starts_with('/')
        && !NO_HOME.contains(&&user.home[..])
        && fs::metadata(&user.home).map_or(true, is_usable)
}

/// An owner has every permission, since it can change the mode.
fn permits(user: &Account, folder: &fs::Metadata, permission: u32) -> bool {
    let is_in_group = folder.gid() == user.gid || user.groups.contains(&folder.gid());
    let permission = if is_in_group { permission << 3 } else { permission };
    user.uid == 0 || folder.uid() == user.uid || folder.mode() & permission != 0
}

/// Creates a folder for the user. If the image has it and the user cannot write in it, the user
/// gets it with its files, since an image's build and a setup leave all that they add to root.
fn give(path: &Path, user: &Account) -> io::Result<()> {
    let Ok(path) = path.canonicalize() else {
        fs::create_dir_all(path)?;
        return chown(path, Some(user.uid), Some(user.gid));
    };
    let folder = path.join(".").metadata()?;
    let is_volume = VOLUMES.iter().any(|volume| path == Path::new(volume));
    if user.uid == 0 || is_system(&path) || (!is_volume && permits(user, &folder, WRITE)) {
        return Ok(());
    }
    for entry in WalkDir::new(path) {
        let entry = entry?;
        let owner = entry.metadata()?.uid();
        if owner != user.uid && (owner == 0 || owner == folder.uid()) {
            lchown(entry.path(), Some(user.uid), Some(user.gid))?;
        }
    }
    Ok(())
}

fn is_system(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path == Path::new(folder))
        || SYSTEM_TREES.iter().any(|tree| path.starts_with(tree))
}

/// A snapshot lists a file under its real path, but the volumes under their usual names.
fn real_path(path: &str) -> String {
    let real = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let in_volume = VOLUMES.iter().find_map(|volume| {
        let rest = real.strip_prefix(fs::canonicalize(volume).ok()?).ok()?;
        Some(Path::new(volume).iter().chain(rest).collect::<PathBuf>())
    });
    in_volume.unwrap_or(real).to_string_lossy().into()
}
