//! Tests that, for any event log, the adapters build requests that the strict server accepts, and
//! that each request has the previous one as its prefix.

use std::collections::HashMap;
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContentBlock, ContextOpened, Image, Message, ModelSettings, Role, ToolResult};
use berth_provider::{Providers, Request};
use berth_tests::WAIT_TIMEOUT;
use berth_tests::model::{Model, Protocol, Reply};
use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::json;

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    random.choice(choices).unwrap()
}

fn unruly_reply(random: &mut Rng) -> Reply {
    let mut reply = if random.bool() { Reply::reasoning("Hm") } else { Reply::empty() };
    for _ in 0..random.u8(..4) {
        reply = if random.bool() {
            reply.and_text(pick(random, &["", " \n", "Text"]))
        } else {
            let name = pick(random, &["bash", "", "a.b", &"n".repeat(200)]).to_owned();
            let arguments =
                ["{}", "", "null", "[1]", "{\"a\":", "{\"a\":\"\\ud800\"}", "{\"a\":1}"];
            let id = pick(random, &["", "same", "a.b:0", "b00000001", &"i".repeat(99)]).to_owned();
            reply.and_raw_call(&name, pick(random, &arguments)).call_id(&id)
        };
    }
    reply
}

fn add(request: &mut Request, role: Role, content: Vec<ContentBlock>) {
    let sequence = request.messages.len() as i64;
    let message = Message { role: role.into(), content, sequence, ..Default::default() };
    request.messages.push(Arc::new(message));
}

fn plain(block: Block) -> Vec<ContentBlock> {
    vec![ContentBlock { block: Some(block), ..Default::default() }]
}

/// Logs a reply, a result for each of its calls, and messages from the user in between.
fn take_step(request: &mut Request, mut content: Vec<ContentBlock>, random: &mut Rng) {
    let mut next = Vec::new();
    for (place, part) in content.iter_mut().enumerate() {
        let Some(Block::ToolCall(call)) = &mut part.block else { continue };
        call.call_id = format!("{}_{place}", request.messages.len());
        let image = Image { media_type: "image/png".into(), blob_id: "blob".into() };
        let result = ToolResult {
            call_id: call.call_id.clone(),
            text: pick(random, &["", "Result"]).into(),
            images: vec![image; random.usize(..2)],
            is_error: random.bool(),
            ..Default::default()
        };
        next.push((Role::Tool, Block::ToolResult(result)));
    }
    for _ in 0..random.u8(u8::from(next.is_empty())..3) {
        next.push((Role::User, Block::Text(pick(random, &["", "More"]).into())));
    }
    random.shuffle(&mut next);
    add(request, Role::Assistant, content);
    next.into_iter().for_each(|(role, block)| add(request, role, plain(block)));
}

#[tokio::test]
async fn any_log_gives_valid_requests_that_only_grow() {
    let replies = Mutex::new(Rng::with_seed(0));
    let model = Model::start(move |_| unruly_reply(&mut replies.lock())).await;
    let table = |protocol, path| {
        let headers = json!({ "authorization": format!("Bearer {}", Model::KEY) });
        let base_url = format!("http://{}{path}", model.address());
        json!({ "protocol": protocol, "base_url": base_url, "headers": headers })
    };
    let tables = [("anthropic", ""), ("openai", "/v1"), ("openai-chat", "/v1")]
        .map(|(name, path)| (name.into(), serde_json::from_value(table(name, path)).unwrap()));
    let providers = Providers::new(tables.into(), WAIT_TIMEOUT).unwrap();

    for seed in 0..25 {
        let mut random = Rng::with_seed(seed);
        let mut request = Request {
            settings: ModelSettings { accepts_images: Some(random.bool()), ..Default::default() },
            context: Arc::new(ContextOpened::default()),
            context_sequence: 0,
            messages: Vec::new(),
            images: HashMap::from([("blob".into(), "png".into())]),
            cache_key: String::new(),
            tenant_key: None,
        };
        add(&mut request, Role::User, plain(Block::Text(format!("Task {seed}"))));
        for _context in 0..3 {
            request.settings.name = random.choice(Protocol::ALL).unwrap().model().into();
            request.context_sequence = request.messages.len() as i64;
            let mut before = Vec::new();
            for _step in 0..5 {
                let reply = providers.call(&request, |_| {}).await;
                let reply = reply.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                let sent = model.last_request().messages.clone();
                assert!(sent.starts_with(&before), "seed {seed}: {before:#?} became {sent:#?}");
                before = sent;
                take_step(&mut request, reply.content, &mut random);
            }
        }
    }
}
