//! Tests `berth mcp login` and `logout`, and which requests a grant is used for.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::sources::{assert_says, failure};

fn with_parameter(url: &Url, name: &str, value: &str) -> Url {
    let mut changed = url.clone();
    let others = url.query_pairs().filter(|(key, _)| key != name);
    changed.query_pairs_mut().clear().extend_pairs(others).append_pair(name, value);
    changed
}

#[tokio::test]
async fn a_login_serves_its_vaults_sessions_at_its_url_until_the_logout() {
    let setup = Setup::start().await;
    let Setup { berth, shop, .. } = &setup;
    setup.run("vaults create v").await.unwrap();
    setup.run("vaults create empty").await.unwrap();
    let chat = session(berth, "a", &["empty", "v"]).await;
    assert_says(&listing_error(&chat).await, &[&setup.login_command()]);

    setup.log_in().await;
    assert_eq!(chat.ask(ORDER).await, "done");
    assert_eq!(session(berth, "b", &["v", "empty"]).await.ask(ORDER).await, "done");
    let shown = setup.run("vaults show v").await.unwrap();
    assert_says(&shown, &[&shop.url(), "active", "read"]);
    let listed = setup.run("vaults list --json").await.unwrap();
    assert!(listed.contains(&shop.url()) && !(shown + &listed).contains(ISSUED));

    let vaultless = session(berth, "c", &[]).await;
    assert_says(&listing_error(&vaultless).await, &["berth mcp login --vault VAULT"]);
    for (id, suffix) in [("d", "?tenant=2"), ("e", "/more")] {
        use_server(berth, &(shop.url() + suffix)).await;
        assert_ne!(listing_error(&session(berth, id, &["v"]).await).await, "");
    }
    assert_eq!(shop.count("strayed"), 0);

    let logout = format!("mcp logout --vault v {}", shop.url().replace("http", "HTTP"));
    setup.run(&logout).await.unwrap();
    assert_says(&setup.run(&logout).await.unwrap_err(), &["no grant"]);
    assert_says(&failure(&chat, ORDER).await, &[&setup.login_command(), "was not run"]);
    assert_eq!(shop.count("ordered"), 2);
}

#[tokio::test]
async fn a_known_client_signs_in_by_a_pasted_address_and_is_told_of_a_missing_scope() {
    let setup = Setup::start().await;
    let known = "--client-id known --client-secret issued-a:+secret \
        --redirect-url http://localhost:0/known --no-browser";
    let mut login = setup.start_login(&format!("{known} --scope write")).await;
    let answer = login.answer().await;
    login.paste("not an address").await;
    login.paste(&format!(" {answer}\r")).await;
    assert_says(&login.finish().await.unwrap(), &["Paste the whole address", "stored"]);

    let chat = session(&setup.berth, "a", &["v"]).await;
    assert_says(&listing_error(&chat).await, &[&setup.login_command(), "'--scope=read write'`"]);
    setup.start_login(&format!("{known} '--scope=read write'")).await.approve().await;
    setup.shop.revoke("access");
    assert_eq!(chat.ask(ORDER).await, "done");
    assert_eq!(["registered", "refresh"].map(|event| setup.shop.count(event)), [0, 1]);
}

#[tokio::test]
async fn only_the_issuers_answer_to_this_login_is_accepted() {
    let setup = Setup::start().await;
    for (name, value, cause) in
        [("iss", "https://other.test", "issuer mismatch"), ("error", "access_denied", "denied")]
    {
        let login = setup.start_login("").await;
        visit(&with_parameter(&login.answer().await, name, value)).await;
        assert_says(&login.finish().await.unwrap_err(), &[cause]);
    }
    let url = setup.shop.url();
    for (arguments, cause) in [
        (format!("{url} --redirect-url http://other.test/"), "--redirect-url"),
        (format!("{url} --client-secret s"), "--client-id"),
        ("shop".into(), "whole URL"),
        (format!("http://{}/mcp", setup.berth.monitor_address()), "no OAuth metadata"),
    ] {
        let refusal = setup.run(&format!("mcp login --vault v {arguments}")).await;
        assert_says(&refusal.unwrap_err(), &[cause]);
    }
    assert_eq!(setup.shop.count("issued"), 0);

    let (browser, opened) = (setup.shop.path("browser"), setup.shop.path("browser.opened"));
    fs::write(&browser, "#!/bin/sh\nprintf %s \"$1\" >\"$0.opened\"\n").unwrap();
    fs::set_permissions(&browser, fs::Permissions::from_mode(0o700)).unwrap();
    let mut command = setup.command(&format!("mcp login --vault v {url}"));
    let mut login = Login::start(command.env("BROWSER", &browser)).await;
    let is_opened = |text: &String| text == login.address.as_str();
    eventually("the browser", async || fs::read_to_string(&opened).ok().filter(is_opened)).await;
    // Neither the end of the input nor another login's answer ends the wait.
    login.child.stdin.take();
    let stray = with_parameter(&login.answer().await, "state", "other");
    assert_eq!(visit(&stray).await.status(), 400);
    login.approve().await;
}
