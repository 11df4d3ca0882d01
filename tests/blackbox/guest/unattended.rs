//! Tests that git never waits for a person.

use super::Fixture;

const CONFLICT: &str = "git init -qb main .; git config core.editor 'sleep 1000;'; \
    git config sequence.editor 'sleep 1000;'; git config user.name a; git config user.email a@a.test; \
    echo a >f; git add f; git commit -qm a; git checkout -qb side; echo b >f; git commit -qam b; \
    git checkout -q main; echo c >f; git commit -qam c; git checkout -q side; git rebase main; \
    echo d >f; git add f";

#[tokio::test]
async fn git_waits_for_no_editor_or_password_and_the_users_editor_wins() {
    let sandbox = Fixture::start().await;
    sandbox.run(CONFLICT).await;
    let edits = "git rebase --continue && git commit --amend && git rebase -i main \
        && git checkout main && git merge --edit --no-ff side && ! git tag -a v1";
    let edited = sandbox.run(edits).await;
    assert_eq!(edited.exit_code, 0, "{edited:?}");
    let amend = "import os; os.system('git commit --amend')";
    assert_eq!(sandbox.py(amend).await.result, "0");
    let asked = sandbox.run("echo url=https://a.test | git credential fill").await;
    assert!(asked.stderr.contains("terminal prompts disabled"), "{asked:?}");

    for name in ["EDITOR", "VISUAL", "GIT_EDITOR"] {
        let amend = format!("{name}=\"sed -i '1c by {name}'\" git commit -q --amend");
        let subject = sandbox.sh(&format!("{amend}; git log -1 --format=%s")).await;
        assert_eq!(subject, format!("by {name}\n"));
    }
    let squash = "for n in 1 2; do echo $n >$n; git add $n; git commit -qm $n; done; \
        git -c core.editor='sed -i 2s/pick/fixup/' rebase -qi HEAD~2; git log -1 --format=%s";
    assert_eq!(sandbox.sh(squash).await, "1\n");
}
