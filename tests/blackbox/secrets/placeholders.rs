//! Tests what happens to a secret placeholder that the model writes, and to a file that a cell
//! rewrites.

use berth_api::v1::ToolOutcome::{NotRun, Ran};
use berth_api::v1::{Agent, ToolOutcome};
use berth_tests::{Launch, Postgres, docker, eventually};
use serde_json::{Value, json};

use super::{
    VALUE, assert_nowhere, chat_with_token, create, github_token, labels, random_text, set,
};
use crate::control::{agent, submit, waiting};
use crate::sessions::{Chat, Stack};

fn call(tool: &str, arguments: Value) -> String {
    format!("!{tool} {arguments}")
}

fn write(path: &str, content: &str) -> String {
    call("write", json!({ "file_path": path, "content": content }))
}

fn edit(path: &str, old: &str, new: &str) -> String {
    call("edit", json!({ "file_path": path, "old_string": old, "new_string": new }))
}

/// The file as a model would copy it.
async fn read(chat: &Chat, path: &str) -> String {
    let listing = chat.ask(&call("read", json!({ "file_path": path }))).await;
    listing.lines().map(|line| format!("{}\n", line.split_once('\t').unwrap().1)).collect()
}

async fn content(chat: &Chat, path: &str) -> String {
    String::from_utf8(chat.download(path).await.unwrap()).unwrap()
}

async fn last_outcome(chat: &Chat) -> ToolOutcome {
    chat.outcomes().await.pop().unwrap()
}

fn private_key() -> String {
    let body = [random_text(64, 1), random_text(64, 2), random_text(12, 3)].join("\n");
    format!("-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----\n")
}

#[tokio::test]
async fn a_placeholder_is_restored_in_the_file_that_it_came_from() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    set(&chat, "v", "PHRASE", "first half\nsecond half", false).await.unwrap();
    create(&chat, &["v"], None).await.unwrap();
    let (one, two, key) = (github_token(1), github_token(2), private_key());
    let file = format!("DEBUG=0\nA={one}\nB={two}\nC=first half\nsecond half\n{key}");
    chat.upload(".env", file.as_bytes()).await.unwrap();
    let seen = read(&chat, ".env").await;
    let outline = "DEBUG=0\nA=<github-token>\nB=<github-token>\nC=<PHRASE>\n<PHRASE>\n-----BEGIN";
    assert!(labels(&seen).starts_with(outline), "{seen}");
    assert!(stack.model.last_request().system.contains("[masked-secret:NAME:TAG]"));
    chat.ask(&write(".env", &seen.replace("DEBUG=0", "DEBUG=1"))).await;
    assert_eq!(content(&chat, ".env").await, file.replace("DEBUG=0", "DEBUG=1"));

    let crlf = file.replace('\n', "\r\n");
    chat.upload("crlf", crlf.as_bytes()).await.unwrap();
    assert_eq!(read(&chat, "crlf").await, seen);
    chat.ask(&edit("crlf", &seen[8..], &format!("{}END\n", &seen[8..]))).await;
    assert_eq!(content(&chat, "crlf").await, crlf + "END\r\n");

    chat.ask(&call("read", json!({ "file_path": ".env", "view_range": [8, 8] }))).await;
    chat.ask(&call("grep", json!({ "pattern": "." }))).await;
    for part in [&one, "second half", &random_text(64, 2), &random_text(12, 3)] {
        assert_nowhere(part, &stack, &chat).await;
    }
}

#[tokio::test]
async fn anywhere_else_a_placeholder_is_refused_and_reveals_no_secret() {
    let stack = Stack::start().await;
    stack.save_agent(agent()).await;
    let chat = stack.chat("a");
    set(&chat, "v", "KEPT_OUT", VALUE, false).await.unwrap();
    create(&chat, &["v"], None).await.unwrap();
    let stand_in = chat.ask(VALUE).await;
    chat.upload("old", b"text").await.unwrap();
    for task in [
        format!("$ rm -rf {VALUE}"),
        format!(">>> open('new', 'w').write('{stand_in}')"),
        write("new", &stand_in),
        write("old", &stand_in),
        write(&stand_in, "text"),
        edit("old", "text", &stand_in),
        call("grep", json!({ "pattern": stand_in.replace('[', "\\[").replace(']', "\\]") })),
        call("lookup", json!({ "id": 1, "token": stand_in })),
    ] {
        let refusal = chat.ask(&task).await;
        assert!(refusal.starts_with("Not run: ") && refusal.contains("stand-in"), "{refusal}");
        assert_eq!(last_outcome(&chat).await, NotRun, "{task}");
    }
    assert_eq!(chat.ask("$ ls; cat old").await, "old\ntext");

    // A cell cannot get a secret from outside its sandbox either.
    let cell = ">>> open('got', 'w').write(tools.lookup(id=1))";
    let call_id = waiting(&chat.run_as("cell", cell).await.unwrap()).remove(0).0;
    submit(&chat, &call_id, VALUE).await.unwrap();
    assert!(chat.run_as("cell", cell).await.unwrap().success);
    assert_eq!(content(&chat, "got").await, stand_in);

    // A file that already contains such text stays writable.
    chat.ask(&write("got", &format!("{stand_in} again"))).await;
    assert_eq!(content(&chat, "got").await, format!("{stand_in} again"));
}

#[tokio::test]
async fn a_refusal_gives_advice_specific_to_the_case() {
    let stack = Stack::start().await;
    let chat = chat_with_token(&stack).await;
    let file = chat.ask("$ mkdir $TOKEN; echo kept > $TOKEN/a; echo A=$TOKEN | tee .env").await;
    let path = format!("{}/a", chat.ask("$ ls").await);
    for task in [call("read", json!({ "file_path": path })), format!("$ cat {path}")] {
        assert!(chat.ask(&task).await.contains("a glob such as *"), "{task}");
    }
    assert_eq!(chat.ask("$ cat */a").await, "kept");

    assert!(chat.ask(&write(".env", "A=[masked-secret:TOKEN]")).await.contains("with its tag"));
    assert_eq!(content(&chat, ".env").await, format!("A={VALUE}\n"));
    chat.ask(&write(".env", "A=")).await;
    assert!(chat.ask(&write(".env", &file)).await.contains("this file does not hold now"));
}

#[tokio::test]
async fn no_line_of_a_private_key_leaks_when_it_is_decorated_or_partly_shown() {
    let stack = Stack::start().await;
    let chat = chat_with_token(&stack).await;
    let lines =
        Vec::from_iter((1..9).map(|seed| random_text(64, seed)).chain([random_text(24, 9)]));
    let body = lines.join("\n");
    let key = format!("-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----\n");
    chat.upload("key.pem", key.as_bytes()).await.unwrap();
    for task in [
        "$ sed s/^/-/ key.pem",
        "$ grep -n . key.pem",
        "$ tail -3 key.pem",
        ">>> print(open('key.pem').readlines())",
        ">>> print(tools.read(file_path='key.pem', view_range=[3, 4]))",
        ">>> tools.grep(pattern='^[A-Za-m]', path='key.pem')",
        r#"!grep {"pattern": "^[A-Za-m]", "path": "key.pem"}"#,
    ] {
        assert!(labels(&chat.ask(task).await).contains("<private-key>"), "{task}");
    }
    let seen = chat.ask("$ sed -n 3p key.pem").await;
    chat.ask(&edit("key.pem", &seen, &format!("{seen} "))).await;
    assert_eq!(content(&chat, "key.pem").await, key.replace(&lines[1], &format!("{} ", lines[1])));
    for line in &lines {
        assert_nowhere(line, &stack, &chat).await;
    }
}

#[tokio::test]
async fn a_cell_rewrites_a_project_and_only_the_intended_bytes_change() {
    let stack = Stack::start().await;
    let chat = chat_with_token(&stack).await;
    let example = "KEY = 'AKIAIOSFODNN7EXAMPLE'  # ASIAPACIFICREGION001";
    let file = format!("old = 1\n{example}\n{VALUE} {}\n{}", github_token(1), private_key());
    for path in ["a.py", "b.py"] {
        chat.upload(path, file.as_bytes()).await.unwrap();
    }
    let cell = r"import re
text = lambda path: re.sub(r'(?m)^ *\d+\t', '', tools.read(file_path=path)).replace('old =', 'new =')
tools.write(file_path='a.py', content=text('a.py'))
changed = text('b.py')
with open('b.py', 'w') as file: file.write(changed)
print(tools.grep(pattern='AKIA|ghp_', path='a.py'))";
    let found = chat.ask(&call("python", json!({ "code": cell }))).await;
    let lines = format!("/workspace/a.py:2:{example}\n/workspace/a.py:3:<TOKEN> <github-token>");
    assert_eq!(labels(&found), lines);
    for path in ["a.py", "b.py"] {
        assert_eq!(content(&chat, path).await, file.replace("old =", "new ="), "{path}");
    }
    for part in [VALUE, &github_token(1), &random_text(64, 1)] {
        assert_nowhere(part, &stack, &chat).await;
    }
}

#[tokio::test]
async fn a_cell_reads_a_file_exactly_or_not_at_all() {
    let stack = Stack::start().await;
    let chat = chat_with_token(&stack).await;
    let windows = format!("\u{feff}one\r\n{VALUE}\r\nlast");
    chat.upload("windows", windows.as_bytes()).await.unwrap();
    chat.upload("latin", b"caf\xe9\n").await.unwrap();
    chat.upload("long", "a line\n".repeat(50_000).as_bytes()).await.unwrap();
    let cell = r"import re
for path in ['windows', 'latin', 'long']:
    try:
        tools.write(file_path=path, content=re.sub(r'(?m)^ *\d+\t', '', tools.read(file_path=path)))
    except tools.ToolError as error:
        print(error)";
    assert_eq!(
        chat.ask(&call("python", json!({ "code": cell }))).await,
        "latin is not UTF-8; read it with open().\n\
         long is too long for one result; read it with open()."
    );
    assert_eq!(content(&chat, "windows").await, windows);
}

/// The edit removes the secret, so the placeholder can no longer be resolved from the file.
#[tokio::test]
async fn an_edit_that_a_crash_kept_out_of_the_log_still_counts_as_run() {
    let postgres = Postgres::start().await;
    let mut stack =
        Stack::with(|launch| launch.flag("database", postgres.url()).flag("lease", "2s")).await;
    let chat = stack.chat("a").create().await;
    chat.upload("file", format!("{}\n", github_token(1)).as_bytes()).await.unwrap();
    let stand_in = read(&chat, "file").await;
    postgres.query(
        "CREATE FUNCTION block() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           IF position('Replaced 1'::bytea IN new.body) > 0 OR position('Changed '::bytea IN new.body) > 0
           THEN RAISE 'blocked'; END IF; RETURN new; END $$;
         CREATE TRIGGER block BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION block()",
    );
    chat.send(&edit("file", &stand_in, "gone")).await;
    eventually("the edit", async || {
        let is_edited = |id: &String| docker(&["exec", id, "cat", "/workspace/file"]) == "gone";
        stack.sandbox.containers().into_iter().find(is_edited)
    })
    .await;
    stack.berth.kill();
    postgres.query("DROP FUNCTION block CASCADE");
    stack.berth.restart().await;
    assert_eq!(chat.turn(2).await.output, "Changed file.");
    assert_eq!(chat.outcomes().await, [Ran, Ran]);
}

#[tokio::test]
async fn replicas_agree_on_a_placeholder_and_an_agent_with_no_tools_is_told_of_it_once() {
    let postgres = Postgres::start().await;
    let stack = Stack::with(|launch| launch.flag("database", postgres.url())).await;
    let other = Launch::orchestrator(&stack.sandbox).model(&stack.model);
    let other = other.flag("database", postgres.url()).start().await;
    stack.save_agent(Agent { agent_id: "default".into(), ..Default::default() }).await;
    let stand_in = stack.chat("a").ask(&github_token(1)).await;
    let chat = Chat::new(&other, "b");
    assert_eq!(chat.ask(&github_token(1)).await, stand_in);
    assert_ne!(chat.ask(&github_token(2)).await, stand_in);
    let request = stack.model.last_request();
    let texts = request.user_texts();
    assert!(texts.len() == 3 && texts[0].contains("shown as stand-ins"), "{texts:?}");
}
