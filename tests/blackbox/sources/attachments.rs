//! Tests images, PDFs and other files sent with a message.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::{Attachment, ModelSettings, RunTaskRequest, SendMessageRequest};
use berth_tests::model::{Message, Protocol};
use tonic::Code;

use super::{PIXEL, assert_says, pixel};
use crate::sessions::Stack;

const PDF: &[u8] = b"%PDF-1.4\n1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj\n\
    2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj\n\
    3 0 obj <</Type /Page /Parent 2 0 R /MediaBox [0 0 9 9]>> endobj\n\
    trailer <</Root 1 0 R>>\n%%EOF\n";

fn file(name: &str, data: &[u8]) -> Attachment {
    Attachment { name: name.into(), data: data.to_vec().into() }
}

fn task(task: &str, attachments: Vec<Attachment>) -> RunTaskRequest {
    RunTaskRequest { task: task.into(), attachments, ..Default::default() }
}

#[tokio::test]
async fn images_and_pdfs_reach_the_model_by_every_protocol_and_survive_a_restart() {
    let mut stack = Stack::start().await;
    let files = vec![file("misnamed.txt", &pixel()), file("Q3 résumé.pdf", PDF)];
    let expected = [
        Message::Image(PIXEL.into()),
        Message::Document { name: "Q3 résumé.pdf".into(), base64: BASE64_STANDARD.encode(PDF) },
        Message::User("Look".into()),
    ];
    let model = |protocol: Protocol, accepts_images| {
        Some(ModelSettings { name: protocol.model().into(), accepts_images, ..Default::default() })
    };
    for protocol in Protocol::ALL {
        let request =
            RunTaskRequest { model: model(protocol, Some(true)), ..task("Look", files.clone()) };
        let answer = stack.chat(&format!("{protocol:?}")).run_with(request).await.unwrap();
        assert!(answer.success, "{answer:?}");
        assert_eq!(stack.model.last_request().messages, expected);
    }
    stack.berth.restart().await;
    stack.chat("Anthropic").ask("Again").await;
    assert_eq!(stack.model.last_request().messages[..3], expected);

    let request = RunTaskRequest { model: model(Protocol::Chat, None), ..task("Look", files) };
    let heard = stack.chat("text-only").run_with(request).await.unwrap().output;
    assert_says(&heard, &["does not take images", "does not take PDFs"]);
    assert!(stack.sandbox.containers().is_empty());
}

#[tokio::test]
async fn other_files_go_to_the_workspace_once() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let large = [pixel(), vec![7; 5 << 20]].concat();
    let files = vec![
        file("it's $(a).csv", b"1,2\r\n"),
        file("empty", b""),
        file("photo.png", &large),
        file("cut.pdf", &PDF[..60]),
    ];
    let request = RunTaskRequest {
        request_id: "once".into(),
        ..task("$ cat attachments/*.csv; echo changed > attachments/empty", files)
    };
    for _ in 0..2 {
        assert_eq!(chat.run_with(request.clone()).await.unwrap().output, "1,2");
    }
    assert_eq!(
        Vec::from_iter(stack.model.last_request().user_texts()[0].lines()),
        [
            "[Attached: /workspace/attachments/it's $(a).csv (5 bytes).]",
            "[Attached: /workspace/attachments/empty (0 bytes).]",
            "[Attached: /workspace/attachments/photo.png (5242950 bytes). Shown scaled down.]",
            "[Attached: /workspace/attachments/cut.pdf (60 bytes). Not shown: it is cut off.]",
        ]
    );
    assert_eq!(chat.download("attachments/empty").await.unwrap(), b"changed\n");
    assert!(chat.download("attachments/photo.png").await.unwrap() == large);

    let message = SendMessageRequest {
        session_id: chat.id.clone(),
        text: "$ cat attachments/empty attachments/empty-2".into(),
        attachments: vec![file("empty", b"newer")],
        ..Default::default()
    };
    chat.client().send_message(message).await.unwrap();
    assert_eq!(chat.turn(2).await.output, "changed\nnewer");
    let told = stack.model.last_request().user_texts().join("\n");
    assert_says(&told, &["[Attached: /workspace/attachments/empty-2 (5 bytes).]"]);
}

#[tokio::test]
async fn concurrent_messages_each_keep_their_file_and_repeating_them_adds_none() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ mkdir attachments; printf mine > attachments/data.csv").await;
    let sends = ["x", "yy", "zzz", "x", "yy", "zzz"].map(async |id| {
        let request = task("Look", vec![file("data.csv", id.as_bytes())]);
        chat.run_with(RunTaskRequest { request_id: id.into(), ..request }).await.unwrap()
    });
    futures::future::join_all(sends).await;
    let listed = chat.ask("$ ls -A attachments | wc -l; cat attachments/data.csv").await;
    assert_eq!(listed, "4\nmine");
    let told = stack.model.last_request().user_texts().join("\n");
    let mut contents = Vec::new();
    for note in told.lines().filter_map(|line| line.strip_prefix("[Attached: ")) {
        let (path, size) = note.split_once(' ').unwrap();
        let content = String::from_utf8(chat.download(path).await.unwrap()).unwrap();
        assert_eq!(size, format!("({} bytes).]", content.len()));
        contents.push(content);
    }
    contents.sort();
    assert_eq!(contents, ["x", "yy", "zzz"]);
}

#[tokio::test]
async fn a_bad_name_is_refused_before_anything_is_created() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let names = ["", " ", "..", "../up", "/top", "two\nlines", &"n".repeat(256)];
    let mut cases = Vec::from(names.map(|name| (vec![file(name, b"x")], "attachments[0].name")));
    cases.push((vec![file("same", b"x"); 2], "two files named \"same\""));
    cases.push((vec![file("many", b"x"); 101], "the limit is 100"));
    for (files, cause) in cases {
        let status = chat.run_with(task("Look", files)).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
        assert_says(status.message(), &[cause]);
    }
    assert_eq!(chat.try_get().await.unwrap_err().code(), Code::NotFound);
}
