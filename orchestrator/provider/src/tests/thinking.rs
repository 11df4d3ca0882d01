//! Thinking and commentary that a model marks up in its text.

use berth_api::v1::Aside;
use berth_api::v1::content_block::Block;
use serde_json::{Value, json};

use super::{answered, decode, encode, request, user};
use crate::draft::Draft;
use crate::protocol::Protocol::{self, Anthropic, Chat, Responses};
use crate::{Delta, Reply};

/// The stream of a reply that is only these pieces of text.
pub(super) fn stream(protocol: Protocol, pieces: &[&str]) -> Vec<Value> {
    let deltas = pieces.iter().map(|text| match protocol {
        Anthropic => {
            json!({ "type": "content_block_delta", "delta": { "type": "text_delta", "text": text } })
        }
        Responses => json!({ "type": "response.output_text.delta", "delta": text }),
        Chat => json!({ "choices": [{ "delta": { "content": text } }] }),
    });
    let item = json!({ "type": "message", "content": [{ "text": pieces.concat() }] });
    let (start, end) = match protocol {
        Anthropic => (
            vec![json!({ "type": "content_block_start", "content_block": { "type": "text" } })],
            vec![json!({ "type": "message_stop" })],
        ),
        Responses => (
            vec![],
            vec![
                json!({ "type": "response.output_item.done", "item": item }),
                json!({ "type": "response.completed" }),
            ],
        ),
        Chat => (vec![], vec![json!({ "choices": [{ "finish_reason": "stop" }] })]),
    };
    start.into_iter().chain(deltas).chain(end).collect()
}

/// Reasoning, commentary and answer.
type Channels = [String; 3];

fn channels(reply: &Reply) -> Channels {
    let [mut reasoning, mut commentary, mut answer] = Channels::default();
    for part in &reply.content {
        match (&part.block, part.aside()) {
            (Some(Block::Reasoning(thought)), _) => reasoning += &thought.text,
            (Some(Block::Text(text)), Aside::Commentary) => commentary += text,
            (Some(Block::Text(text)), _) => answer += text,
            _ => panic!("{part:?}"),
        }
    }
    [reasoning, commentary, answer]
}

/// What the deltas of `events` showed, and the reply if it is over.
fn watch(protocol: Protocol, events: &[Value]) -> (Channels, Option<Reply>) {
    let [mut reasoning, mut commentary, mut answer] = Channels::default();
    let mut on_delta = |delta: Delta| match delta {
        Delta::Reasoning(text) => reasoning += text,
        Delta::Commentary(text) => commentary += text,
        Delta::Text(text) => answer += text,
        Delta::Retraction => reasoning += &std::mem::take(&mut answer),
    };
    let mut draft = Draft::new(&mut on_delta);
    events.iter().for_each(|event| protocol.decode(&event.to_string(), &mut draft).unwrap());
    let reply = draft.finish(protocol).ok();
    ([reasoning.trim().into(), commentary, answer], reply)
}

/// Checks the reply and its deltas, in each protocol, with the text cut in several ways.
#[track_caller]
fn assert_splits(text: &str, expected: [&str; 3]) {
    let characters = Vec::from_iter(text.chars());
    for size in [1, 2, 5, usize::MAX] {
        let pieces = Vec::from_iter(characters.chunks(size).map(String::from_iter));
        let pieces = Vec::from_iter(pieces.iter().map(String::as_str));
        for protocol in [Anthropic, Responses, Chat] {
            let (live, reply) = watch(protocol, &stream(protocol, &pieces));
            assert_eq!(channels(&reply.unwrap()), expected, "{text:?} in {protocol:?}");
            assert_eq!(live, expected, "{text:?} live, in pieces of {size}");
        }
    }
}

#[test]
fn text_between_thinking_tags_is_reasoning() {
    for text in [
        "<think>\nHm.\n</think>\n\n5",
        "\n <think>Hm.</think> 5",
        "<think> Hm. </think>5",
        "<think>H</think>\n<think>m.</think>5",
        "<thinking>Hm.</thinking>5",
        "<thought>Hm.</thought>5",
        "<reasoning>Hm.</reasoning>5",
        "<seed:think>Hm.</seed:think>5",
        "[THINK]Hm.[/THINK]5",
        "◁think▷Hm.◁/think▷5",
        "<|channel>thought\nHm.<channel|>5",
    ] {
        assert_splits(text, ["Hm.", "", "5"]);
    }
    assert_splits("<think>\n\n</think>\n\n    5", ["", "", "    5"]);
    assert_splits("One.\n<think>Hm.</think>\nTwo.", ["Hm.", "", "One.\nTwo."]);
    assert_splits("<think>a</think>One.<think>b</think>Two.", ["ab", "", "One.Two."]);
    assert_splits("<think>Is `</think>` it?</think>No", ["Is `</think>` it?", "", "No"]);
    assert_splits("<think>```\n5\" `ls`</think>Hi", ["```\n5\" `ls`", "", "Hi"]);
}

#[test]
fn thinking_that_is_never_closed_is_no_answer() {
    assert_splits("<think>It is 5", ["It is 5", "", ""]);
    assert_splits("<think>It is 5</thi", ["It is 5</thi", "", ""]);
    assert_splits("<think>", ["", "", ""]);
}

#[test]
fn text_before_a_lone_closing_tag_is_reasoning() {
    for (thought, tag) in [
        ("Hm.", "\n</think>\n\n"),
        ("Hm", "</think>"),
        ("Hm.", " </think> "),
        ("so it is", " </think>\n"),
        ("A 5\" nail", "</think>\n"),
        ("Try:\n```sh\nls\n```", "\n</think>\n"),
        ("Not `<think>` here.", "\n</think>\n"),
        ("Hm.", "[/THINK]"),
        ("", "</think>\n\n"),
    ] {
        assert_splits(&format!("{thought}{tag}done"), [thought, "", "done"]);
    }
    assert_splits("Hm.\n</think>", ["Hm.", "", ""]);
}

#[test]
fn an_answer_that_mentions_the_tags_is_left_whole() {
    for text in [
        "`<think>` opens it, and `</think>` closes it.",
        "Use ``a ` </think>b`` there.",
        "Models put it in <think>...</think> tags.",
        "<think> and </think> wrap it.",
        "<think> tags hold reasoning.",
        "</think> is the closing tag.",
        "Split the text at </think>, then trim it.",
        "It ends with </think>",
        "Look for '</think>' or \"</think>\".",
        "Like so:\n```xml\n<think>\nHm.\n</think>\n```\nThat is all.",
        "~~~\n</think>\n~~~",
        "````md\n```\n</think>\n```\n````",
        "Like so:\n\n    <think>Hm.\n    </think>\n",
        "> Hm.\n> </think>\n> Five",
        r#"{"quote": "a \" b</think>c"}"#,
        "<answer>\n<reasoning>\nSo.\n</reasoning>\n</answer>",
        "Harmony has <|channel|>final<|message|> in it.",
        " \n1 < 2 [T] <thin",
        "analysis of assistants",
    ] {
        assert_splits(text, ["", "", text]);
    }
    let mention = "It is `</think>`.";
    assert_splits(&format!("<think>Hm.</think>{mention}"), ["Hm.", "", mention]);
}

#[test]
fn harmonys_channels_are_kept_apart() {
    let analysis = "<|channel|>analysis<|message|>Hm.<|end|>";
    let note = "<|start|>assistant<|channel|>commentary<|message|>Adding.<|end|>";
    let answer = "<|start|>assistant<|channel|>final<|message|>5";
    assert_splits(&format!("{analysis}{note}{answer}<|return|>"), ["Hm.", "Adding.", "5"]);
    assert_splits(&format!("Hm.<|end|>{answer}"), ["Hm.", "", "5"]);
    assert_splits(&format!("{answer} `<|end|>` 6"), ["", "", "5 `<|end|>` 6"]);
    assert_splits(analysis, ["Hm.", "", ""]);
    assert_splits("analysisHm.assistantfinal5", ["analysisHm.", "", "5"]);
}

#[test]
fn only_what_may_be_a_tag_is_held_back() {
    let live = |text| watch(Chat, &stream(Chat, &[text])[..1]).0;
    assert_eq!(live("<think>Hm.</thi"), ["Hm.", "", ""]);
    assert_eq!(live("<think>Hm.</think>A"), ["Hm.", "", "A"]);
    assert_eq!(live("1 <b> a"), ["", "", "1 <b> a"]);
    assert_eq!(live("<tool_call>{"), ["", "", ""]);
}

#[test]
fn no_way_of_cutting_a_text_changes_how_it_is_split() {
    let words = [
        "<think>",
        "</think>",
        "<|channel|>",
        "<|message|>",
        "<|end|>",
        "commentary",
        "analysis",
        "assistantfinal",
        "`",
        "```",
        "\"",
        "\n",
        " ",
        " is ",
        " tag",
        ".",
        "é",
        "<",
        "◁",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..150 {
        let text: String = (0..10).map(|_| random.choice(words).unwrap()).collect();
        let whole = channels(&decode(Chat, &stream(Chat, &[&text])).unwrap());
        assert_splits(&text, whole.each_ref().map(String::as_str));
    }
}

#[test]
fn mistrals_thinking_parts_are_reasoning() {
    let thinking = json!({ "type": "thinking", "thinking": [{ "type": "text", "text": "Hm." }] });
    let delta = json!({ "content": [thinking, { "type": "text", "text": "5" }] });
    let events = [json!({ "choices": [{ "delta": delta, "finish_reason": "stop" }] })];
    assert_eq!(channels(&decode(Chat, &events).unwrap()), ["Hm.", "", "5"]);
}

#[test]
fn thinking_from_tags_is_not_sent_back() {
    for protocol in [Anthropic, Responses, Chat] {
        let reply = decode(protocol, &stream(protocol, &["<think>Hm.</think>Five"])).unwrap();
        let request = request([user("?")].into_iter().chain(answered(reply)));
        let body = encode(protocol, &request, &[]).to_string();
        assert!(body.contains("Five") && !body.contains("Hm."), "{body}");
    }
}

#[test]
fn commentary_is_an_aside_and_goes_back_with_its_phase_in_any_epoch() {
    let mut events = Vec::new();
    for (index, (phase, text)) in
        [("commentary", "Adding."), ("final_answer", "5")].iter().enumerate()
    {
        let item = json!({ "type": "message", "phase": phase, "content": [{ "text": text }] });
        events.extend([
            json!({ "type": "response.output_item.added", "output_index": index, "item": item }),
            json!({ "type": "response.output_text.delta", "output_index": index, "delta": text }),
            json!({ "type": "response.output_item.done", "output_index": index, "item": item }),
        ]);
    }
    events.push(json!({ "type": "response.completed" }));
    let (live, reply) = watch(Responses, &events);
    let reply = reply.unwrap();
    assert_eq!(channels(&reply), ["", "Adding.", "5"]);
    assert_eq!(live, channels(&reply));

    let mut request = request([user("?")].into_iter().chain(answered(reply)));
    for context_sequence in [0, 9] {
        request.context_sequence = context_sequence;
        let sent = &encode(Responses, &request, &[])["input"][1];
        assert_eq!([&sent["phase"], &sent["content"][0]["text"]], ["commentary", "Adding."]);
    }
}

#[test]
fn a_lone_closing_tag_is_text_once_the_reply_has_thought_elsewhere() {
    let quote = "The file says:\n</think>\nDone.";
    assert_splits(&format!("<think>Hm.</think>{quote}"), ["Hm.", "", quote]);

    let delta = |delta| json!({ "choices": [{ "delta": delta, "finish_reason": "stop" }] });
    let events = [json!({ "reasoning_content": "Hm." }), json!({ "content": quote })].map(delta);
    let reply = decode(Protocol::Chat, &events).unwrap();
    assert_eq!(reply.content.last().unwrap().block, Some(Block::Text(quote.into())));
}
