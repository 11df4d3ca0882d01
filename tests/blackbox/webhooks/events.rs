//! Tests which events are sent, and has Anthropic's SDK verify every one.

use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::schedule_service_client::ScheduleServiceClient;
use berth_api::v1::*;
use berth_tests::Launch;
use berth_tests::model::{Model, Reply};
use serde_json::{Value, json};

use super::Subscriber;
use super::receiver::{Receiver, verify};
use crate::control::{agent, resolve, rule, submit, waiting, with_rules};
use crate::managed::run_sdk;
use crate::sessions::{Stack, obey};

/// Follows a webhook that subscribes to every type of event.
struct Feed {
    hook: Subscriber,
    receiver: Receiver,
    secret: String,
    event_types: Vec<String>,
    seen: usize,
}

impl Feed {
    async fn of(stack: &Stack) -> Self {
        let (hook, receiver) = (Subscriber::new(&stack.berth, "w"), Receiver::answering(200).await);
        let refusal = hook.create(&receiver.url, &[]).await.unwrap_err();
        let all = Vec::from_iter(refusal.message().split_once("from ").unwrap().1.split(", "));
        let secret = hook.create(&receiver.url, &all).await.unwrap();
        let event_types = all.into_iter().map(String::from).collect();
        Self { hook, receiver, secret, event_types, seen: 0 }
    }

    /// The `data` of each delivery that has been stored since the last call.
    async fn take(&mut self) -> Vec<Value> {
        let new = self.hook.deliveries().await.split_off(self.seen);
        self.seen += new.len();
        let data = |it: WebhookDelivery| it.body.parse::<Value>().unwrap()["data"].take();
        new.into_iter().map(data).collect()
    }

    /// Like [`Self::take`], and checks that they are these events of one resource.
    async fn expect(&mut self, resource: &str, id: &str, names: &str) -> Vec<Value> {
        let new = self.take().await;
        let expected = names.split(' ').map(|name| json!([format!("{resource}.{name}"), id, id]));
        let found =
            new.iter().map(|it| json!([it["type"], it["id"], it[format!("{resource}_id")]]));
        assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
        new
    }

    /// Checks that every type that `is_covered` names has arrived, and that the SDK takes them all.
    async fn finish(self, stack: &mut Stack, is_covered: fn(&str) -> bool) {
        self.hook.delivered().await;
        let posts = self.receiver.posts();
        for name in self.event_types.iter().filter(|name| is_covered(name)) {
            assert!(posts.iter().any(|post| post.data()["type"] == **name), "no {name}");
        }
        verify(&mut stack.berth, &posts, &[&self.secret], &[]).await;
    }
}

#[tokio::test]
async fn a_sessions_life_is_told_in_events_that_the_sdk_verifies() {
    let model = Model::start(|request| match request.last_user_text() {
        "Flaky" => Reply::text("Done.").after([Reply::error(500, "try again")]),
        _ => obey(request).usage(100, 10, 0),
    });
    let mut stack = Stack::of(model.await, Launch::sandbox(), |launch| launch).await;
    stack.save_agent(with_rules([rule("bash", "deploy", PolicyAction::Ask)])).await;
    let mut feed = Feed::of(&stack).await;
    let few = Subscriber::new(&stack.berth, "few");
    few.create(&Receiver::answering(200).await.url, &["session.archived"]).await.unwrap();
    let chat = stack.chat("a");

    chat.ask("Hi").await;
    feed.expect("session", "a", "created status_run_started status_idled").await;
    chat.ask("Flaky").await;
    feed.expect("session", "a", "status_run_started status_rescheduled status_idled").await;

    let fork = ForkSessionRequest {
        session_id: "a".into(),
        new_session_id: "b".into(),
        ..Default::default()
    };
    chat.client().fork_session(fork).await.unwrap();
    feed.expect("session", "b", "created").await;

    let task = "!lookup {\"id\":7}";
    let (call_id, _) = waiting(&chat.run_as("tool", task).await.unwrap()).remove(0);
    feed.expect("session", "a", "status_run_started requires_action status_idled").await;
    // The wait's end is told by a driver that did not see its start.
    feed.hook.delivered().await;
    stack.berth.restart().await;
    submit(&chat, &call_id, "seven").await.unwrap();
    chat.run_as("tool", task).await.unwrap();
    feed.expect("session", "a", "status_run_started status_idled").await;

    let task = format!("!spawn_agent {}", json!({ "prompt": "$ echo deploy" }));
    let (call_id, _) = waiting(&chat.run_as("thread", &task).await.unwrap()).remove(0);
    let names = "status_run_started thread_created requires_action status_idled";
    let thread = feed.expect("session", "a", names).await[1]["session_thread_id"].take();
    assert_eq!(stack.chat(thread.as_str().unwrap()).get().await.parent_session_id, "a");
    resolve(&chat, &call_id, true).await.unwrap();
    chat.run_as("thread", &task).await.unwrap();
    let names = "status_run_started thread_idled thread_terminated status_idled";
    feed.expect("session", "a", names).await;

    let outcome = Some(OutcomeCriteria { checks: vec!["true".into()], ..Default::default() });
    let options = Some(TurnOptions { outcome, ..Default::default() });
    let task = RunTaskRequest { task: "Hi".into(), options, ..Default::default() };
    chat.run_with(task).await.unwrap();
    feed.expect("session", "a", "status_run_started outcome_evaluation_ended status_idled").await;

    let title = Some("New".into());
    let update = UpdateSessionRequest { session_id: "a".into(), title, ..Default::default() };
    chat.client().update_session(update).await.unwrap();
    feed.expect("session", "a", "updated").await;

    let prices = Some(Prices { input: 1e6, output: 1e6, ..Default::default() });
    let model =
        Some(ModelSettings { name: "anthropic/scripted".into(), prices, ..Default::default() });
    let budgeted = CreateSessionRequest {
        session_id: "c".into(),
        agent: Some(Agent { model, ..agent() }),
        budget: Some(SessionBudget { max_cost: 0.01 }),
        ..Default::default()
    };
    chat.client().create_session(budgeted).await.unwrap();
    stack.chat("c").run("$ true").await.unwrap();
    feed.expect("session", "c", "created status_run_started budget_reached status_idled").await;

    chat.archive().await.unwrap();
    chat.delete().await;
    feed.expect("session", "a", "status_terminated archived deleted").await;
    assert_eq!(few.delivered().await.len(), 1);
    feed.finish(&mut stack, |name| name.starts_with("session.")).await;
}

#[tokio::test]
async fn each_change_to_another_resource_is_told_once() {
    let mut stack = Stack::start().await;
    let mut feed = Feed::of(&stack).await;
    run_sdk(&mut stack.berth, "webhooks.change_resources", &[]).await;
    let events = feed.take().await;
    let expected = "agent.created environment.created agent.updated environment.updated \
        vault.created memory_store.created environment.archived environment.deleted \
        vault.archived vault.deleted memory_store.archived memory_store.deleted agent.archived";
    let found = Vec::from_iter(events.iter().map(|it| it["type"].as_str().unwrap()));
    assert_eq!(found.join(" "), expected);

    let agent_id = events[0]["agent_id"].as_str().unwrap();
    let request = DeleteAgentRequest { agent_id: agent_id.into() };
    AgentServiceClient::new(stack.berth.channel()).delete_agent(request).await.unwrap();
    feed.expect("agent", agent_id, "deleted").await;

    run_sdk(&mut stack.berth, "webhooks.run_deployment", &[]).await;
    let events = feed.take().await;
    let schedule_id = events.iter().find_map(|it| it["deployment_id"].as_str()).unwrap().into();
    let request = DeleteScheduleRequest { schedule_id };
    ScheduleServiceClient::new(stack.berth.channel()).delete_schedule(request).await.unwrap();
    feed.finish(&mut stack, |name| !name.starts_with("session.")).await;
}
