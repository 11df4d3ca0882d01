//! Which commands a push may have.

use berth_api::sandbox::v1::{PushPermission, PushRules};

use super::commands::{BRANCHES, Command};

/// Git shows these beside the ref, and the model reads them.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("this session may not push to this repository")]
    ReadOnly,
    #[error("this session may push only to branches that it created; push to a new branch")]
    NotOwn,
    #[error("this session may not force a push; add commits on top, or push to a new branch")]
    Force,
    #[error("the host did not say whether this is a fast-forward; fetch, and try again")]
    Unchecked,
    #[error("this session may not delete a ref")]
    Delete,
    #[error("this session may not push tags, or other refs of this kind")]
    NotBranch,
    #[error("this session may not send push options")]
    Options,
}

/// Everything but whether the command is a fast-forward.
pub fn check(rules: &PushRules, command: &Command) -> Result<(), Refusal> {
    let is_own = if command.creates() && !command.deletes() {
        command.name != rules.start_branch
    } else {
        rules.own_branches.contains(&command.name)
    };
    // Other refs, such as Gerrit's `refs/for/main`, can ask the server to change a branch.
    let is_allowed_kind = command.name.starts_with(BRANCHES)
        || (has(rules, PushPermission::Tags)
            && (command.name.starts_with("refs/tags/")
                || has(rules, PushPermission::ExistingBranches)));
    if rules.read_only {
        Err(Refusal::ReadOnly)
    } else if !is_allowed_kind {
        Err(Refusal::NotBranch)
    } else if command.deletes() && !has(rules, PushPermission::Delete) {
        Err(Refusal::Delete)
    } else if !is_own && !has(rules, PushPermission::ExistingBranches) {
        Err(Refusal::NotOwn)
    } else {
        Ok(())
    }
}

pub fn must_fast_forward(rules: &PushRules, command: &Command) -> bool {
    !command.creates() && !command.deletes() && !has(rules, PushPermission::Force)
}

/// An option can ask a server to merge the branch into another.
pub fn allows_options(rules: &PushRules) -> bool {
    has(rules, PushPermission::ExistingBranches)
}

fn has(rules: &PushRules, permission: PushPermission) -> bool {
    rules.permissions.contains(&permission.into())
}

#[cfg(test)]
mod tests {
    use PushPermission::{Delete, ExistingBranches, Force, Tags};

    use super::*;

    /// `change` is `create`, `update` or `delete`.
    fn verdict(permissions: &[PushPermission], change: &str, name: &str) -> Result<(), Refusal> {
        let rules = PushRules {
            own_branches: vec!["refs/heads/own".into()],
            start_branch: "refs/heads/main".into(),
            permissions: permissions.iter().map(|it| i32::from(*it)).collect(),
            read_only: false,
        };
        let id = |zero_for| if change == zero_for { "0" } else { "1" }.repeat(40);
        check(
            &rules,
            &Command { old: id("create"), new: id("delete"), name: format!("refs/{name}") },
        )
    }

    #[test]
    fn by_default_only_new_and_own_branches_may_be_pushed() {
        for (change, name, expected) in [
            ("create", "heads/new", Ok(())),
            ("update", "heads/own", Ok(())),
            ("update", "heads/other", Err(Refusal::NotOwn)),
            ("update", "heads/main", Err(Refusal::NotOwn)),
            ("create", "heads/main", Err(Refusal::NotOwn)),
            ("delete", "heads/own", Err(Refusal::Delete)),
            ("create", "tags/v1", Err(Refusal::NotBranch)),
            ("create", "for/main", Err(Refusal::NotBranch)),
        ] {
            assert_eq!(verdict(&[], change, name), expected, "{change} {name}");
        }
    }

    #[test]
    fn each_permission_adds_only_its_own_case() {
        assert_eq!(verdict(&[ExistingBranches], "update", "heads/main"), Ok(()));
        assert_eq!(verdict(&[ExistingBranches], "delete", "heads/main"), Err(Refusal::Delete));
        assert_eq!(verdict(&[Delete], "delete", "heads/own"), Ok(()));
        assert_eq!(verdict(&[Delete, Force], "delete", "heads/other"), Err(Refusal::NotOwn));
        assert_eq!(verdict(&[Tags], "create", "tags/v1"), Ok(()));
        assert_eq!(verdict(&[Tags], "create", "for/main"), Err(Refusal::NotBranch));
        assert_eq!(verdict(&[Tags, ExistingBranches], "create", "for/main"), Ok(()));
        assert_eq!(verdict(&[Tags, Force], "update", "tags/v1"), Err(Refusal::NotOwn));
    }
}
