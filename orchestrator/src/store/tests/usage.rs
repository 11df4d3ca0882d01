//! Tests of counting and reporting usage.

use berth_machine::{Meter, Spend};

use super::*;

const DAY: i64 = 86_400_000_000;

fn spend(day: i64, model: &str, input_tokens: i64) -> Spend {
    let usage = Usage { input_tokens, cost: 0.5, ..Default::default() };
    Spend { time: Time(day * DAY), model: model.into(), usage }
}

async fn spends(store: &Store, session: &SessionKey, agent: &str, spends: Vec<Spend>) {
    enqueue(store, session, "first", Command::Interrupt(Interrupt::default())).await.unwrap();
    let mut lease = claim(store, session, "one").await.unwrap();
    let mut commit = Commit { spends, ..commit_after(1, []) };
    commit.summary.agent_id = agent.into();
    store.log().commit(&mut lease, commit).await.unwrap();
}

async fn report(store: &Store, query: UsageQuery) -> Vec<String> {
    let rows = store.usage().report(&tenant(), &query, 0, 100).await.unwrap();
    let line = |row: UsageRow| {
        let Usage { input_tokens, unpriced_tokens, cost, .. } = row.usage.unwrap();
        format!("{}: {} {input_tokens} {unpriced_tokens} {cost}", row.group.join("|"), row.calls)
    };
    rows.into_iter().map(line).collect()
}

fn by(group_by: &[Dimension]) -> UsageQuery {
    UsageQuery { group_by: group_by.into(), ..Default::default() }
}

pub async fn usage_is_grouped_and_filtered_and_outlives_its_session(store: Store) {
    assert!(report(&store, by(&[])).await.is_empty());
    let named = |name: &str| SessionCreated { session_id: name.into(), ..Default::default() };
    let red = SessionCreated { labels: [("te'am".into(), "red".into())].into(), ..named("red") };
    let red = store.sessions().create(&tenant(), red, String::new(), Time(0)).await.unwrap();
    let red = red.unwrap().key;
    let mut parent = red.clone();
    for name in ["child", "grandchild"] {
        store.sessions().create_subagent(&parent, named(name), Time(0)).await.unwrap();
        parent = store.sessions().find(&tenant(), name).await.unwrap().unwrap().key;
    }
    let calls = vec![spend(0, "a/x", 1), spend(0, "a/x", 2), spend(1, "a/y", 4)];
    spends(&store, &red, "lead", calls).await;
    spends(&store, &parent, "aide", vec![spend(1, "a/x", 8)]).await;
    spends(&store, &create(&store, "plain").await, "lead", vec![spend(2, "a/x", 16)]).await;

    let team = [Dimension::Label("te'am".into())];
    assert_eq!(report(&store, by(&team)).await, [": 1 16 0 0.5", "red: 4 15 0 2"]);
    let first_days =
        UsageQuery { last_day: "1970-01-02".into(), ..by(&[Dimension::Day, Dimension::Model]) };
    assert_eq!(
        report(&store, first_days).await,
        ["1970-01-01|a/x: 2 3 0 1", "1970-01-02|a/x: 1 8 0 0.5", "1970-01-02|a/y: 1 4 0 0.5"]
    );
    let narrow = UsageQuery {
        first_day: "1970-01-02".into(),
        model: "a/x".into(),
        labels: [("te'am".into(), "red".into())].into(),
        ..by(&[Dimension::Agent])
    };
    assert_eq!(report(&store, narrow).await, ["aide: 1 8 0 0.5"]);
    let lead = UsageQuery { agent_id: "lead".into(), ..by(&[]) };
    assert_eq!(report(&store, lead).await, [": 4 23 0 2"]);
    assert_eq!(store.usage().report(&"other".into(), &by(&[]), 0, 100).await.unwrap(), []);

    store.sessions().delete(&red).await.unwrap();
    assert_eq!(report(&store, by(&team)).await, [": 5 31 0 2.5"]);
}

pub async fn nonsense_from_a_provider_fails_no_commit(store: Store) {
    let calls = [i64::MAX, i64::MAX, -5].map(|tokens| spend(0, "a/\0", tokens));
    spends(&store, &create(&store, "s").await, "", calls.into()).await;
    assert_eq!(report(&store, by(&[])).await, [": 3 8589934592 0 1.5"]);
}

pub async fn older_calls_are_counted_once_and_not_again_in_a_fork(store: Store) {
    let usage = |input_tokens, cost| Some(Usage { input_tokens, cost, ..Default::default() });
    let reply = |usage| Kind::ModelCallFinished(ModelCallFinished { usage, ..Default::default() });
    let side_model = Some(ModelSettings { name: "a/small".into(), ..Default::default() });
    let mut lease = leased_session(&store, "fork").await;
    let older = [
        Kind::ContextOpened(ContextOpened { model_name: "a/big".into(), ..Default::default() }),
        reply(usage(100, 1.0)),
        Kind::SessionForked(SessionForked::default()),
        Kind::SideCallStarted(SideCallStarted { model: side_model, ..Default::default() }),
        reply(usage(1, 0.25)),
        Kind::SideCallFinished(SideCallFinished {
            start_sequence: 5,
            usage: usage(2, 0.0),
            ..Default::default()
        }),
    ];
    let older = commit_after(1, older);
    let mut meter = Meter::default();
    older.events.iter().for_each(|event| drop(meter.read(event)));
    store.log().commit(&mut lease, older).await.unwrap();
    let upgrade = "INSERT INTO uncounted_sessions SELECT id, tenant, head FROM sessions";
    store.database().pool.execute(upgrade).await.unwrap();
    let mut newer = commit_after(7, [reply(usage(4, 0.25))]);
    newer.spends.extend(meter.read(&newer.events[0]));
    store.log().commit(&mut lease, newer).await.unwrap();

    assert!(store.usage().is_incomplete(&tenant()).await.unwrap());
    tokio::try_join!(store.usage().backfill(), store.usage().backfill()).unwrap();
    assert!(!store.usage().is_incomplete(&tenant()).await.unwrap());
    assert_eq!(
        report(&store, by(&[Dimension::Model])).await,
        ["a/big: 2 5 0 0.5", "a/small: 1 2 2 0"]
    );
}
