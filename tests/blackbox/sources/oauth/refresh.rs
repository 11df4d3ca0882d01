//! Tests when tokens are refreshed, and that each refresh token is used once.

use std::time::Duration;

use berth_tests::Signal;
use futures::future::join_all;

use super::*;
use crate::secrets::key;
use crate::sources::{assert_says, failure};

#[tokio::test]
async fn a_token_is_refreshed_when_it_expires_or_is_refused_and_is_never_shown() {
    let postgres = Postgres::start().await;
    let on_sqlite = expire_and_refuse(Launch::orchestrator_alone(), &[]);
    tokio::join!(on_sqlite, expire_and_refuse(on_postgres(&postgres), &["json"]));
}

async fn expire_and_refuse(launch: Launch, shop_arguments: &[&str]) {
    let setup = Setup::with(launch, shop_arguments).await;
    let Setup { berth, shop, model } = &setup;
    shop.write("lifetime", "1");
    setup.log_in().await;
    shop.write("lifetime", "3600");
    tokio::time::sleep(Duration::from_secs(2)).await;
    let chat = session(berth, "a", &["v"]).await;
    assert_eq!(chat.ask(ORDER).await, "done");
    assert_eq!(["refresh", "refused"].map(|event| shop.count(event)), [1, 0]);

    shop.revoke("access");
    assert_says(&chat.ask("!shop__token {}").await, &["[masked OAuth token]"]);
    shop.write("bare", "");
    shop.revoke("access");
    assert_eq!(chat.ask(ORDER).await, "done");
    assert_eq!(["refresh", "ordered"].map(|event| shop.count(event)), [3, 2]);

    let sent = &model.last_request().json;
    assert!(!format!("{:?} {} {sent}", chat.events().await, berth.logs()).contains(ISSUED));
}

#[tokio::test]
async fn a_grant_outlasts_an_outage_and_a_revoked_one_names_the_command() {
    let setup = Setup::start().await;
    let (shop, login) = (&setup.shop, setup.login_command());
    setup.log_in().await;
    let chat = session(&setup.berth, "a", &["v"]).await;
    assert_eq!(chat.ask(ORDER).await, "done");

    shop.revoke("access");
    shop.write("down", "");
    assert_says(&failure(&chat, ORDER).await, &["500", "was not run"]);
    shop.remove("down");
    assert_eq!(chat.ask(ORDER).await, "done");

    shop.write("strict", "");
    assert_says(&failure(&chat, ORDER).await, &["refused the token", &login, "was not run"]);
    shop.remove("strict");

    shop.revoke("access");
    shop.revoke("refresh");
    assert_says(&failure(&chat, ORDER).await, &["revoked", &login, "was not run"]);
    let refreshes = shop.count("refresh");
    assert_says(&failure(&chat, ORDER).await, &["revoked", &login]);
    assert_eq!(shop.count("refresh"), refreshes);
    assert_says(&setup.run("vaults show v").await.unwrap(), &["revoked"]);

    setup.log_in().await;
    assert_eq!(chat.ask(ORDER).await, "done");
    assert_eq!(shop.count("ordered"), 3);
}

#[tokio::test]
async fn a_refresh_outlasts_an_interrupt_and_a_shutdown_and_the_grant_a_new_key_and_a_restore() {
    let launch =
        Launch::orchestrator_alone().flag("vault-key", key(1)).flag("shutdown-timeout", "60s");
    let mut setup = Setup::with(launch, &[]).await;
    setup.log_in().await;
    let chat = session(&setup.berth, "a", &["v"]).await;
    assert_eq!(chat.ask(ORDER).await, "done");

    setup.shop.revoke("access");
    setup.shop.write("hold", "");
    chat.send(ORDER).await;
    setup.shop.wait_for("refresh", 1).await;
    chat.interrupt().await;
    setup.berth.signal(Signal::SIGTERM);
    let address = setup.berth.address();
    eventually("the shutdown", async || TcpStream::connect(address).await.err()).await;
    setup.shop.remove("hold");
    assert!(setup.berth.wait().await.success());

    let (database, backup) = (setup.berth.flag("database").unwrap(), setup.shop.path("backup"));
    setup.run(&format!("backup --database {database} {}", backup.display())).await.unwrap();
    assert!(!String::from_utf8_lossy(&fs::read(&backup).unwrap()).contains(ISSUED));
    setup.berth.set_flag("database", format!("sqlite://{}", backup.display()));
    setup.berth.set_flag("vault-key", key(2));
    setup.berth.restart().await;
    assert_says(&failure(&chat, ORDER).await, &["--vault-key", "was not run"]);
    for keys in [format!("{},{}", key(2), key(1)), key(2)] {
        setup.berth.set_flag("vault-key", keys);
        setup.berth.restart().await;
    }
    assert_eq!(chat.ask(ORDER).await, "done");
    assert_eq!(["refresh", "ordered"].map(|event| setup.shop.count(event)), [1, 2]);
}

#[tokio::test]
async fn tokens_that_arrive_while_the_database_is_down_are_stored_later() {
    let mut postgres = Postgres::start().await;
    let setup = Setup::with(on_postgres(&postgres), &[]).await;
    let shop = &setup.shop;
    setup.log_in().await;
    shop.revoke("access");
    shop.write("hold", "");
    let chat = session(&setup.berth, "a", &["v"]).await;
    chat.send("Hello").await;
    shop.wait_for("refresh", 1).await;
    postgres.stop();
    shop.remove("hold");
    shop.wait_for("issued", 2).await;
    postgres.restart().await;
    eventually("the database", async || chat.try_get().await.ok()).await;
    chat.turn(1).await;
    assert_eq!(chat.ask(ORDER).await, "done");
    assert_eq!(shop.count("refresh"), 1);
}

#[tokio::test]
async fn replicas_share_one_refresh_and_take_over_from_a_dead_one() {
    let postgres = Postgres::start().await;
    let mut setup = Setup::with(on_postgres(&postgres), &[]).await;
    let mut second = on_postgres(&postgres).model(&setup.model).start().await;
    setup.log_in().await;
    let shop = &setup.shop;
    let mut chats = Vec::new();
    for (index, replica) in [&setup.berth, &second].repeat(6).into_iter().enumerate() {
        chats.push(session(replica, &format!("s{index}"), &["v"]).await);
    }

    shop.revoke("access");
    shop.write("hold", "");
    let answer_late = async {
        shop.wait_for("refused", chats.len()).await;
        shop.wait_for("refresh", 1).await;
        let deadline = || postgres.query("SELECT locked_until FROM grants");
        let first = deadline();
        eventually("a longer lock", async || (deadline() != first).then_some(())).await;
        shop.remove("hold");
    };
    let (answers, ()) = tokio::join!(join_all(chats.iter().map(|it| it.ask(ORDER))), answer_late);
    assert_eq!(answers, ["done"; 12]);
    assert_eq!(["refresh", "ordered"].map(|event| shop.count(event)), [1, 12]);

    // Only the first replica runs for now, so it is known to be the one that refreshes.
    second.terminate().await;
    shop.revoke("access");
    shop.write("stall", "");
    chats[0].send(ORDER).await;
    shop.wait_for("refresh", 2).await;
    setup.berth.kill();
    second.restart().await;
    assert_eq!(chats[1].ask(ORDER).await, "done");
    assert_eq!(["refresh", "ordered"].map(|event| shop.count(event)), [3, 13]);
}
