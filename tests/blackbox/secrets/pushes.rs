//! Tests fetching and pushing with a repository's token, against `git http-backend` over TLS.

use berth_api::sandbox::v1::{NetworkMode, PushPermission};
use berth_api::v1::{CreateSessionRequest, ForkSessionRequest, Repository};
use berth_shared::status::field;
use berth_tests::{Launch, isolated, run, tool};

use super::VALUE;
use super::host::{Host, assert_never_held, bind, recorded, session};
use super::repositories::{diff, sh};
use crate::sessions::{Chat, Stack};

/// Makes `shop`, which has `lib` as a submodule and a file in LFS, and `docs` and `other`.
const REPOSITORIES: &str = r#"
    export HOME=$PWD; mkdir lfs
    git config --global user.name Test; git config --global user.email test@example.test
    for name in lib docs other shop; do
        git init -q -b main $name; cd $name
        echo one >file; git add .; git commit -qm First; echo $name >file
        if [ $name = shop ]; then
            printf '[submodule "lib"]\npath = lib\nurl = git@api.test:git/lib.git\n' >.gitmodules
            echo '*.bin filter=lfs diff=lfs merge=lfs -text' >.gitattributes
            echo large >../large; git lfs pointer --file ../large >data.bin 2>/dev/null
            mv ../large ../lfs/$(sha256sum <../large | cut -c-64)
        fi
        git add .
        [ $name != shop ] || git update-index --add --cacheinfo 160000,$(git -C ../lib rev-parse HEAD),lib
        # As when a nested repository is committed by mistake.
        [ $name != shop ] || git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),stray
        git commit -qm Second; git branch theirs; cd ..; git clone -q --bare $name git/$name.git
    done"#;

pub async fn git_host() -> Host {
    let host = Host::start().await;
    sh(host.path(), REPOSITORIES);
    host
}

fn repository(host: &Host, name: &str) -> Repository {
    let url = format!("https://{}/git/{name}.git", host.name());
    Repository { url, token_secret: "TOKEN".into(), ..Default::default() }
}

async fn start() -> (Host, Stack) {
    let host = git_host().await;
    let stack = host.stack(|launch| launch.flag("lease", "2s")).await;
    (host, stack)
}

/// Each ref of a repository at the host, with its last commit's subject.
fn refs(host: &Host, name: &str) -> String {
    let format = "%(refname:short)=%(subject)";
    sh(host.path(), &format!("git -C git/{name}.git for-each-ref --format='{format}' | xargs"))
}

async fn assert_pushes(chat: &Chat, script: &str) {
    let output = chat.ask(&format!("$ (set -e; {script}) 2>&1; echo code $?")).await;
    assert!(output.ends_with("code 0"), "{script}: {output}");
}

async fn assert_refused(chat: &Chat, script: &str, reason: &str) {
    let output = chat.ask(&format!("$ {script}")).await;
    let has_reason = |line: &str| line.contains("[remote rejected]") && line.contains(reason);
    assert!(output.lines().any(has_reason), "{script}: {output}");
}

#[tokio::test]
async fn a_private_repository_is_cloned_changed_and_pushed_with_no_network_and_no_token() {
    let (host, mut stack) = start().await;
    let author = "Ada O'Neil <ada@example.test>".into();
    let shop = Repository { author, ..repository(&host, "shop") };
    let chat = session(&stack, "a", NetworkMode::None, &[shop]).await;
    assert_eq!(
        chat.ask("$ cat file lib/file data.bin; git status -s; echo [$TOKEN]").await,
        "shop\nlib\nlarge\n[]"
    );
    let told = stack.model.requests()[0].json.to_string();
    assert!(told.contains("You cannot push to a branch that you did not create, or force a push"));

    // Over a megabyte, git sends a probe and then chunks.
    let change =
        "head -c 2M /dev/urandom >noise; echo larger >data.bin; git add .; git commit -qm Fix";
    assert_pushes(&chat, &format!("git switch -qc fix; {change}; git push")).await;
    stack.berth.restart().await;
    stack.sandbox.restart().await;
    assert_pushes(
        &chat,
        "git commit -q --allow-empty -m More; git push; git fetch; git -C lib fetch",
    )
    .await;
    assert_eq!(refs(&host, "shop"), "fix=More main=Second theirs=Second");
    let pushed = "git -C git/shop.git log -1 --format='%an %ae' fix; cat lfs/* | sort";
    assert_eq!(sh(host.path(), pushed), "Ada O'Neil ada@example.test\nlarge\nlarger");

    for (script, reason) in [
        ("git commit -q --amend --allow-empty -m Rewritten; git push -f", "may not force"),
        ("git push origin +HEAD~1:fix", "may not force"),
        ("git push origin HEAD:main", "only to branches that it created"),
        ("git push origin HEAD:theirs HEAD:refs/heads/second", "only to branches that it created"),
        ("git push origin :fix", "may not delete"),
        ("git tag v2; git push origin v2", "may not push tags"),
        ("git -C lib push origin HEAD:refs/heads/new", "may not push to this repository"),
    ] {
        assert_refused(&chat, script, reason).await;
    }
    assert_eq!(refs(&host, "shop"), "fix=More main=Second theirs=Second");
    recorded(&chat, r#"POST /git/shop.git/git-receive-pack ["TOKEN"] 200"#).await;
    recorded(
        &chat,
        "POST /git/shop.git/git-receive-pack [\"TOKEN\"] 0 refs/heads/fix: this session may not force",
    )
    .await;

    // Nothing else on the host is reached, with or without the token.
    let before = host.process.logs();
    for path in ["whoami", "git/other.git/info/refs", "git/shop.git/../other.git/info/refs"] {
        let site = format!("https://{}", host.name());
        let get = format!("$ curl -s --path-as-is {site}/git/shop.git/HEAD {site}/{path}");
        assert!(chat.ask(&get).await.contains("not among this sandbox's allowed hosts"), "{path}");
    }
    assert!(host.process.logs()[before.len()..].lines().all(|line| line.contains("shop.git/HEAD")));
    assert_never_held(&stack, &chat).await;
}

#[tokio::test]
async fn a_fast_forward_passes_however_its_commits_reach_the_host() {
    let (host, stack) = start().await;
    let chat = session(&stack, "a", NetworkMode::None, &[repository(&host, "docs")]).await;
    let commit = "git commit -q --allow-empty -m";
    assert_pushes(&chat, &format!("git switch -qc fix; {commit} Start; git push")).await;
    // Long messages that are alike are sent as deltas.
    let many = format!("for n in $(seq 30); do {commit} Many -m \"$(seq 300) $n\"; done");
    assert_pushes(&chat, &format!("{many}; git push")).await;
    // The host has these from another branch, so the push has none of them, or only the last.
    let elsewhere =
        |branch| format!("{commit} A; {commit} B; git push origin HEAD:refs/heads/{branch}");
    assert_pushes(&chat, &format!("{}; git push", elsewhere("x"))).await;
    assert_pushes(&chat, &format!("{}; {commit} C; git push", elsewhere("y"))).await;
    let side = format!("git switch -qc side main; {commit} Side; git merge -q --no-edit fix");
    assert_pushes(&chat, &format!("{side}; {commit} Merged; git push origin HEAD:fix")).await;
    assert_refused(&chat, "git push -f origin origin/y:refs/heads/fix", "may not force").await;
    sh(host.path(), "touch overloaded");
    assert_refused(&chat, "git push -f origin origin/y:refs/heads/fix", "did not say whether")
        .await;
    let own_login = "git -c http.extraHeader='Authorization: Bearer own' push origin HEAD:main";
    sh(host.path(), "printf own >token");
    assert_refused(&chat, own_login, "only to branches that it created").await;
    sh(host.path(), &format!("printf {VALUE} >token"));

    // A pretended creation of an existing branch fails at the host, and claims nothing.
    let line = "$(printf %040d 0) $(git rev-parse main) refs/heads/theirs";
    let body = format!(
        "{{ printf '0075%s\\0report-status0000' \"{line}\"; git pack-objects --stdout -q </dev/null; }}"
    );
    let url = repository(&host, "docs").url;
    let kind = "Content-Type: application/x-git-receive-pack-request";
    let forged = chat
        .ask(&format!("$ {body} | curl -s -H '{kind}' --data-binary @- {url}/git-receive-pack"))
        .await;
    assert!(forged.contains("ng refs/heads/theirs") && !forged.contains("Berth"), "{forged}");
    assert_refused(&chat, "git push origin HEAD:theirs", "only to branches that it created").await;

    let request = ForkSessionRequest {
        session_id: "a".into(),
        new_session_id: "b".into(),
        ..Default::default()
    };
    chat.client().fork_session(request).await.unwrap();
    let fork = stack.chat("b");
    assert_refused(&fork, &format!("{commit} Fork; git push origin HEAD:fix"), "that it created")
        .await;
    assert_pushes(&fork, "git push origin HEAD:refs/heads/z").await;
    assert_eq!(refs(&host, "docs"), "fix=Merged main=Second theirs=Second x=B y=B z=Fork");
}

#[tokio::test]
async fn several_repositories_each_have_their_own_folder_depth_and_rules() {
    use PushPermission::{Delete, ExistingBranches, Force, Tags};
    let (host, stack) = start().await;
    let push_permissions = [ExistingBranches, Force, Delete, Tags].map(i32::from).into();
    let repositories = [
        Repository { depth: 1, r#ref: "theirs".into(), ..repository(&host, "docs") },
        Repository { path: "./a b/c/".into(), push_permissions, ..repository(&host, "other") },
        Repository {
            read_only: true,
            skip_lfs: true,
            skip_submodules: true,
            ..repository(&host, "shop")
        },
    ];
    let chat = session(&stack, "a", NetworkMode::None, &repositories).await;
    let look = "$ cat docs/file 'a b/c/file'; git -C docs rev-list --count HEAD; ls shop/lib; head -c7 shop/data.bin";
    assert_eq!(chat.ask(look).await, "docs\nother\n1\nversion");
    let commit = "echo new >>file; git commit -qam";
    assert_pushes(
        &chat,
        &format!("cd docs; git switch -qc fix; {commit} A; git push; {commit} B; git push"),
    )
    .await;
    assert_eq!(refs(&host, "docs"), "fix=B main=Second theirs=Second");
    assert_pushes(&chat, "cd 'a b/c'; git tag v1; git push origin +HEAD~1:main :theirs v1").await;
    assert_eq!(refs(&host, "other"), "main=First v1=Second");
    assert_refused(
        &chat,
        "git -C shop push --no-verify origin HEAD:refs/heads/new",
        "may not push to this",
    )
    .await;
    let patch = String::from_utf8(diff(&chat).await.unwrap()).unwrap();
    assert_eq!(
        Vec::from_iter(patch.lines().filter(|it| it.starts_with("+++"))),
        ["+++ b/docs/file"]
    );
}

#[tokio::test]
async fn a_push_with_a_stand_in_has_the_default_rules() {
    let (host, stack) = start().await;
    let chat = session(&stack, "a", NetworkMode::Open, &[]).await;
    let clone = format!("git clone -q https://me:$TOKEN@{}/git/docs.git .", host.name());
    let commit = "git commit -q --allow-empty -m";
    assert_pushes(
        &chat,
        &format!(
            "{clone}; {commit} A; git push origin HEAD:fix; {commit} B; git push origin HEAD:fix"
        ),
    )
    .await;
    assert_refused(&chat, "git push origin main", "only to branches that it created").await;
    assert_eq!(refs(&host, "docs"), "fix=B main=Second theirs=Second");

    let fill = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 60).executescript(\
        'WITH RECURSIVE seed(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM seed WHERE n < 9999) \
         INSERT INTO pushed_branches SELECT session_id, repository, n FROM pushed_branches, seed')";
    run(isolated(tool("python3")).args(["-c", fill]).arg(stack.berth.data_dir().join("berth.db")));
    assert_pushes(&chat, "git push origin HEAD:last").await;
    assert!(chat.ask("$ git push origin HEAD:more").await.contains("403"));
    recorded(&chat, "POST /git/docs.git/git-receive-pack [] 0 this session has its limit of 10000")
        .await;
}

#[tokio::test]
async fn a_submodule_of_another_owner_gets_no_token() {
    let (host, stack) = start().await;
    let change = "cd shop; sed -i s,:git/,:elsewhere/, .gitmodules; git -c user.name=A -c user.email=a@a.test commit -q .gitmodules -m Moved";
    sh(host.path(), &format!("{change}; git push -q ../git/shop.git main"));
    let chat = session(&stack, "a", NetworkMode::None, &[repository(&host, "shop")]).await;
    let failed = chat.run("$ true").await.unwrap().error;
    assert!(failed.contains("skip_submodules"), "{failed}");
    let logs = host.process.logs();
    let asked = Vec::from_iter(logs.lines().filter(|line| line.contains("/elsewhere/")));
    assert!(!asked.is_empty() && asked.iter().all(|line| !line.contains(VALUE)), "{logs}");
}

#[tokio::test]
async fn bad_repositories_are_refused_by_field() {
    let berth = Launch::orchestrator_alone().start().await;
    bind(&Chat::new(&berth, "a"), VALUE, &["git.test".into()]).await.unwrap();
    let at = |url: &str| Repository {
        url: url.into(),
        token_secret: "TOKEN".into(),
        ..Default::default()
    };
    let good = at("https://git.test/acme/b.git");
    let force = vec![PushPermission::Force.into()];
    for (name, second) in [
        ("path", at("https://git.test/other/a")),
        ("path", Repository { path: "a/inside".into(), ..good.clone() }),
        ("path", Repository { path: ".".into(), ..good.clone() }),
        ("path", Repository { path: "../out".into(), ..good.clone() }),
        ("path", Repository { path: "/etc".into(), ..good.clone() }),
        ("depth", Repository { depth: -1, ..good.clone() }),
        ("author", Repository { author: "Ada".into(), ..good.clone() }),
        ("push_permissions[0]", Repository { push_permissions: vec![9], ..good.clone() }),
        (
            "push_permissions",
            Repository { push_permissions: force, read_only: true, ..good.clone() },
        ),
        ("token_secret", at("http://git.test/acme/b.git")),
        ("token_secret", at("https://git.test:8443/acme/b.git")),
    ] {
        let repositories = vec![at("https://git.test/acme/a.git"), second];
        let request = CreateSessionRequest {
            vault_ids: vec!["v".into()],
            repositories,
            ..Default::default()
        };
        let refusal = berth.sessions().create_session(request).await.unwrap_err();
        assert_eq!(field(&refusal).unwrap(), format!("repositories[1].{name}"));
    }
}
