//! Mutates a stream so that its events are still JSON, which mutating bytes seldom achieves.

use fastrand::Rng;
use serde_json::{Value, json};

const DICTIONARY: &str = include_str!("../../dictionaries/models");

/// `None` leaves this mutation to libFuzzer.
pub fn events(input: &[u8], seed: u32) -> Option<Vec<u8>> {
    let random = &mut Rng::with_seed(seed.into());
    let (choices, body) = input.split_at_checked(2).filter(|_| random.bool())?;
    let mut events = Vec::from_iter(str::from_utf8(body).ok()?.split("\n\n").map(str::to_owned));
    let (here, there) = (random.usize(..events.len()), random.usize(..events.len()));
    match random.u8(..8) {
        0 => events.insert(there, events[here].clone()),
        1 => events.swap(here, there),
        2 => drop(events.remove(here)),
        _ => {
            let mut event = serde_json::from_str(events[here].strip_prefix("data:")?).ok()?;
            change(&mut event, random);
            events[here] = format!("data: {event}");
        }
    }
    Some([choices, events.join("\n\n").as_bytes()].concat())
}

fn change(value: &mut Value, random: &mut Rng) {
    let is_here = random.u8(..5) == 0;
    match value {
        Value::Object(fields) if !is_here => match random.usize(..=fields.len()) {
            position if position == fields.len() => {
                drop(fields.insert(word(random), anything(random)))
            }
            position => change(fields.values_mut().nth(position).unwrap(), random),
        },
        Value::Array(items) if !is_here => match random.usize(..=items.len()) {
            position if position == items.len() => items.push(anything(random)),
            position => change(&mut items[position], random),
        },
        _ => *value = anything(random),
    }
}

fn anything(random: &mut Rng) -> Value {
    match random.u8(..10) {
        0 => Value::Null,
        1 => json!(random.u8(..3)),
        2 => [json!(-1), json!(i64::MAX), json!(u64::MAX), json!(0.5)][random.usize(..4)].clone(),
        3 => json!(["", " ", "\0", "{", "}", "{}", "null"][random.usize(..7)]),
        4 => json!([anything(random)]),
        5 => json!({ word(random): anything(random) }),
        _ => json!(word(random)),
    }
}

fn word(random: &mut Rng) -> String {
    let words = Vec::from_iter(DICTIONARY.lines());
    words[random.usize(..words.len())].trim_matches('"').to_owned()
}
