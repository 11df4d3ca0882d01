//! The environment variables that the user's programs start with, and how programs are found.

mod start_up;
mod trust;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use berth_wire::message::{Cause, Fault, Interception, Secrets, Settings};

pub use self::start_up::StartUp;
use crate::account::Account;
use crate::container;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Nobody is there to answer an editor, a pager or a prompt. These replace the image's variables,
/// and the user's replace these.
const UNATTENDED: [(&str, &str); 9] = [
    ("EDITOR", "true"),
    // These outrank git's configuration files but, unlike `GIT_EDITOR`, not `git -c`. Git runs an
    // editor in a shell, so each can defer to one that the user names for one command.
    ("GIT_CONFIG_COUNT", "2"),
    ("GIT_CONFIG_KEY_0", "core.editor"),
    ("GIT_CONFIG_VALUE_0", r#"edit() { eval "${VISUAL:-${EDITOR:-true}}" '"$@"'; }; edit"#),
    ("GIT_CONFIG_KEY_1", "sequence.editor"),
    ("GIT_CONFIG_VALUE_1", r#"plan() { eval "$(git var GIT_EDITOR)" '"$@"'; }; plan"#),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GIT_TERMINAL_PROMPT", "0"),
];

pub type Variables = BTreeMap<OsString, OsString>;

#[derive(Default)]
pub struct Environment {
    /// What the service has asked for, which nothing in the image overrides.
    chosen: RefCell<Option<Variables>>,
    /// The only copy on this node. Keeping it here lets it survive a restart of the service.
    secrets: RefCell<Option<Secrets>>,
    needs_secrets: Cell<bool>,
    /// The variables that name trusted roots, and what they were made from.
    trust: RefCell<Option<(Interception, Variables)>>,
    pub start_up: start_up::Cache,
}

impl Environment {
    /// Returns whether anything changed.
    pub fn configure(&self, settings: Settings) -> bool {
        let mut variables = Variables::new();
        let mut set = |name: &str, value: &str| variables.insert(name.into(), value.into());
        // The image's own settings for git stay, and leave only `EDITOR` to keep it from waiting.
        let has_git_settings = std::env::var_os("GIT_CONFIG_COUNT").is_some();
        for (name, value) in UNATTENDED {
            if !(has_git_settings && name.starts_with("GIT_CONFIG_")) {
                set(name, value);
            }
        }
        if settings.proxy {
            for (name, value) in berth_wire::proxy_variables() {
                set(name, &value);
            }
        }
        self.needs_secrets.set(settings.needs_secrets);
        let mut secrets = self.secrets.borrow_mut();
        if settings.secrets.is_some() {
            *secrets = settings.secrets;
        }
        for (name, value) in settings.env.iter().chain(secrets.iter().flat_map(|all| &all.env)) {
            set(name, value);
        }
        if let Some(interception) = settings.interception {
            variables.extend(self.trust_variables(interception, &variables));
        }
        let has_changed = self.chosen.replace(Some(variables.clone())) != Some(variables);
        if has_changed {
            self.start_up.forget();
        }
        has_changed
    }

    fn trust_variables(&self, interception: Interception, chosen: &Variables) -> Variables {
        let mut trust = self.trust.borrow_mut();
        if trust.as_ref().is_none_or(|(installed, _)| *installed != interception) {
            // If root has filled `/dev`, programs report an unknown issuer until the next try.
            let installed = trust::install(&interception, chosen).ok();
            *trust = installed.map(|variables| (interception, variables));
        }
        trust.as_ref().map(|(_, variables)| variables.clone()).unwrap_or_default()
    }

    /// Fails if this boot still needs its secrets. A shell that started without them would lack
    /// them for the whole boot.
    pub fn check_secrets(&self) -> Result<(), Fault> {
        if self.needs_secrets.get() && self.secrets.borrow().is_none() {
            let problem = "the sandbox has restarted and its secrets are not stored, so nothing \
                           was run; give them again with WakeSandbox";
            return Err(Fault::new(Cause::Unready, problem));
        }
        Ok(())
    }

    /// The variables of a program that `account` runs, before any start-up file is read.
    pub fn variables(&self, account: &Account) -> Variables {
        let mut variables = Variables::from([("LANG".into(), "C.UTF-8".into())]);
        variables.extend(std::env::vars_os());
        let Account { name, home, .. } = account;
        // Where `pip install --user` puts programs.
        let path = format!("{home}/.local/bin:{}", image_path());
        let own = [("HOME", home), ("USER", name), ("LOGNAME", name), ("PATH", &path)];
        variables.extend(own.map(|(name, value)| (name.into(), value.into())));
        self.apply_chosen(&mut variables);
        variables
    }

    fn apply_chosen(&self, variables: &mut Variables) {
        variables.retain(|name, _| name != "VISUAL" && name != "GIT_EDITOR");
        variables.extend(self.chosen.borrow().clone().unwrap_or_default());
    }
}

/// Looks on `PATH`, and then in the usual places.
pub fn find_program(variables: &Variables, name: &str) -> Option<PathBuf> {
    let path = variables.get(OsStr::new("PATH")).cloned().unwrap_or_default();
    find_in(std::env::split_paths(&path), name)
}

/// Looks only among the image's own files, so that a file of the user's is never run in the
/// program's place.
pub fn find_program_in_image(name: &str) -> Option<PathBuf> {
    let own = [container::workdir(), Path::new(&container::user().home)];
    let is_in_image = |directory: &PathBuf| {
        directory.is_absolute() && !own.iter().any(|folder| directory.starts_with(folder))
    };
    find_in(std::env::split_paths(&image_path()).filter(is_in_image), name)
}

fn image_path() -> String {
    std::env::var("PATH").unwrap_or_else(|_| DEFAULT_PATH.to_owned())
}

fn find_in(directories: impl Iterator<Item = PathBuf>, name: &str) -> Option<PathBuf> {
    let directories = directories.chain(std::env::split_paths(DEFAULT_PATH));
    directories.map(|directory| directory.join(name)).find(|program| {
        program
            .metadata()
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    })
}
