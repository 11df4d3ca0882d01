//! A property test with random writes, background jobs, uploads, parks, forks, rewinds, archives,
//! crashes and outages of the snapshot store. Every acknowledged byte must be found where the docs
//! say that it is.
//!
//! `FIRST_SEED` says where to start, and `SCHEDULES` how many to run.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::StopReason;
use berth_tests::{Launch, reason};
use fastrand::Rng;

use super::Remote;
use crate::sessions::Chat;

type Files = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug)]
enum Step {
    Write,
    Remove,
    Job,
    Upload,
    Exec,
    Park,
    ForkPresent,
    ForkTurn,
    Rewind,
    Undo,
    Archive,
    Outage,
    Crash,
}

const STEPS: [Step; 13] = [
    Step::Write,
    Step::Remove,
    Step::Job,
    Step::Upload,
    Step::Exec,
    Step::Park,
    Step::ForkPresent,
    Step::ForkTurn,
    Step::Rewind,
    Step::Undo,
    Step::Archive,
    Step::Outage,
    Step::Crash,
];
const WRITES: [Step; 5] = [Step::Write, Step::Remove, Step::Job, Step::Upload, Step::Exec];

/// A chain of sessions, and the files that each should have.
struct Run<'a> {
    remote: &'a mut Remote,
    rng: Rng,
    chat: Chat,
    files: Files,
    /// The files at the end of each turn that succeeded in the current session.
    turns: BTreeMap<i32, Files>,
    /// The files just before each rewind, by the sequence that undoes it.
    rewinds: Vec<(i64, Files)>,
    /// Earlier sessions of the chain, with their files.
    left: Vec<(Chat, Files)>,
}

#[tokio::test]
async fn every_acknowledged_byte_is_found() {
    let variable = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    // The node has capacity for one sandbox, so using another session parks this one's.
    let sandbox = Launch::sandbox().flag("max-sandboxes", 1);
    let mut remote = Remote::start(sandbox, |launch| launch).await;
    for seed in (variable("FIRST_SEED", 0)..).take(variable("SCHEDULES", 2u64) as usize) {
        let chat = remote.stack.chat(&format!("seed-{seed}")).create().await;
        let mut run = Run {
            remote: &mut remote,
            rng: Rng::with_seed(seed),
            chat,
            files: Files::new(),
            turns: BTreeMap::new(),
            rewinds: Vec::new(),
            left: Vec::new(),
        };
        // Every kind of step is run, each after one or two random writes.
        let mut steps = STEPS;
        run.rng.shuffle(&mut steps);
        for step in [Step::Write].into_iter().chain(steps) {
            for _ in 0..run.rng.usize(1..3) {
                let write = run.rng.choice(WRITES).unwrap();
                println!("seed {seed}: {write:?}");
                run.write(write).await;
            }
            println!("seed {seed}: {step:?}");
            run.take(step).await;
        }
        run.left.push((run.chat.clone(), run.files.clone()));
        for (chat, files) in &run.left {
            assert_holds(&chat.fork_at(None).await.unwrap(), files).await;
        }
    }
}

impl Run<'_> {
    async fn take(&mut self, step: Step) {
        match step {
            Step::Park => {
                let other = self.remote.stack.chat("other");
                other.ask("$ true").await;
                assert!(!self.chat.get().await.sandbox.unwrap().running);
            }
            Step::ForkPresent => {
                let fork = self.chat.fork_at(None).await.unwrap();
                self.continue_in(fork, self.files.clone());
            }
            Step::ForkTurn => {
                let (turn, files) = self.any_turn().await;
                let fork = self.chat.fork_at(Some(turn)).await.unwrap();
                self.continue_in(fork, files);
            }
            Step::Rewind => self.rewind().await,
            Step::Undo => {
                self.rewind().await;
                let (sequence, files) = self.rng.choice(&self.rewinds).unwrap().clone();
                let undone = self.chat.undo_rewind(sequence).await.unwrap();
                self.rewinds.push((undone, std::mem::replace(&mut self.files, files)));
            }
            Step::Archive => {
                self.chat.archive().await.unwrap();
                self.chat.until_released().await;
                let fork = self.chat.fork_at(None).await.unwrap();
                self.continue_in(fork, self.files.clone());
            }
            Step::Outage => self.outage().await,
            Step::Crash if self.rng.bool() => self.remote.stack.berth.restart().await,
            Step::Crash => self.remote.stack.sandbox.restart().await,
            write => return self.write(write).await,
        }
        assert_holds(&self.chat, &self.files).await;
    }

    async fn write(&mut self, step: Step) {
        let name = format!("file{}", self.rng.u8(0..6));
        let text: String = (0..self.rng.usize(1..2_000)).map(|_| self.rng.alphabetic()).collect();
        match step {
            Step::Remove => {
                self.files.remove(&name);
                return self.turn(&format!("$ rm -f {name}")).await;
            }
            Step::Write => {
                self.files.insert(name.clone(), text.clone());
                return self.turn(&format!("$ echo {text} > {name}")).await;
            }
            Step::Job => self.chat.write_in_background(&self.remote.stack, &name, &text).await,
            Step::Upload => {
                _ = self.chat.upload(&name, format!("{text}\n").as_bytes()).await.unwrap()
            }
            _ => _ = self.chat.sh(&format!("echo {text} > {name}")).await,
        }
        self.files.insert(name, text);
    }

    async fn turn(&mut self, task: &str) {
        let answer = self.chat.run(task).await.unwrap();
        assert!(answer.success, "{answer:?}");
        self.turns.insert(answer.turn, self.files.clone());
    }

    async fn any_turn(&mut self) -> (i32, Files) {
        if self.turns.is_empty() {
            self.write(Step::Write).await;
            self.write(Step::Upload).await;
        }
        let (turn, files) = self.rng.choice(&self.turns).unwrap();
        (*turn, files.clone())
    }

    async fn rewind(&mut self) {
        let (turn, files) = self.any_turn().await;
        let last = self.chat.get().await.turns;
        let sequence = self.chat.rewind_to(turn).await.unwrap();
        let before = std::mem::replace(&mut self.files, files);
        assert_holds(&self.chat, &self.files).await;
        self.rewinds.push((sequence, before));
        // Rewinding to the turn that was left also restores the files written after it. `Undo`
        // covers that case.
        if turn != last {
            self.turns.remove(&last);
        }
    }

    /// Writes during the outage are acknowledged, although no turn succeeds.
    async fn outage(&mut self) {
        self.remote.store.cut();
        let write = self.rng.choice([Step::Upload, Step::Exec]).unwrap();
        self.write(write).await;
        let answer = self.chat.run("$ echo written > outage").await.unwrap();
        assert_eq!(answer.stop_reason(), StopReason::CleanupUnconfirmed, "{answer:?}");
        self.files.insert("outage".into(), "written".into());
        assert_eq!(reason(self.chat.archive().await), "FILES_NOT_SAVED");
        self.remote.store.repair();
        assert!(self.chat.fork_at(Some(answer.turn)).await.is_ok());
        self.turns.insert(answer.turn, self.files.clone());
    }

    fn continue_in(&mut self, fork: Chat, files: Files) {
        let source = std::mem::replace(&mut self.chat, fork);
        self.left.push((source, std::mem::replace(&mut self.files, files)));
        self.turns.clear();
        self.rewinds.clear();
    }
}

async fn assert_holds(chat: &Chat, files: &Files) {
    let listing = chat.sh("grep -r '' . || true").await;
    let found = BTreeSet::from_iter(listing.lines().map(String::from));
    let wanted = BTreeSet::from_iter(files.iter().map(|(name, text)| format!("./{name}:{text}")));
    assert_eq!(found, wanted, "in the session {}", chat.id);
}
