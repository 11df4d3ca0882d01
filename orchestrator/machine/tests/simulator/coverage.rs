//! Lists every kind of event, work and command, so that a test can require the schedules to reach
//! them all. A feature that has not joined the simulator therefore fails that test.

use std::collections::BTreeSet;

use berth_api::FILE_DESCRIPTOR_SET;
use berth_api::v1::Event;
use berth_machine::{Command, CopyTask, Inspect, Work};
use prost::Message;
use prost_types::{FieldDescriptorProto, FileDescriptorSet};

use crate::world::World;

/// Defines a list of the patterns' names, and a function from a value to its pattern's name. The
/// function's `match` is exhaustive, so a new variant does not compile until it is in the list.
macro_rules! kinds {
    ($all:ident, $name_of:ident, $type:ty, [$($pattern:pat),* $(,)?]) => {
        const $all: &[&str] = &[$(stringify!($pattern)),*];

        pub fn $name_of(value: &$type) -> &'static str {
            match value {
                $($pattern => stringify!($pattern)),*
            }
        }
    };
}

kinds!(
    WORK,
    name_of_work,
    Work,
    [
        Work::CallModel,
        Work::RunTool(_),
        Work::StopCell { .. },
        Work::UseWeb { .. },
        Work::ListMcpTools { .. },
        Work::CallMcp(_),
        Work::Decide { .. },
        Work::Observe { .. },
        Work::PlaceSandbox { .. },
        Work::CreateSandbox(_),
        Work::WakeSandbox(_),
        Work::ParkSandbox(_),
        Work::Checkpoint { .. },
        Work::AskAside(_),
        Work::Deliver { .. },
        Work::Post { .. },
        Work::LeaveSandbox(_),
        Work::Inspect(Inspect { task: CopyTask::Check(..), .. }),
        Work::Inspect(Inspect { task: CopyTask::Amend { .. }, .. }),
        Work::Inspect(Inspect { task: CopyTask::Remove, .. }),
        Work::Recall(_),
        Work::Remember { .. },
        Work::UseMemory { .. },
        Work::LoadSkill { .. },
        Work::ProposeSkill { .. },
    ]
);

kinds!(
    COMMANDS,
    name_of_command,
    Command,
    [
        Command::Send(_),
        Command::Withdraw(_),
        Command::Interrupt(_),
        Command::CancelCall(_),
        Command::Archive(_),
        Command::Expire(_),
        Command::Park(_),
        Command::Move(_),
        Command::OpenWorkspace(_),
        Command::ChangeWorkspace(_),
        Command::SubmitResult(_),
        Command::ResolveApproval(_),
        Command::SetContext(_),
        Command::SetModel(_),
        Command::Compact(_),
        Command::ChangeGoal(_),
        Command::Rewind(_),
        Command::Report(_),
        Command::HoldWorkspace(_),
        Command::ReleaseWorkspace(_),
        Command::Save(_),
    ]
);

/// The kinds that no schedule has reached so far.
pub struct Unreached {
    events: Vec<FieldDescriptorProto>,
    work_and_commands: BTreeSet<&'static str>,
}

impl Unreached {
    pub fn everything() -> Self {
        let files =
            FileDescriptorSet::decode(FILE_DESCRIPTOR_SET).expect("the build wrote it").file;
        let event = files
            .into_iter()
            .filter(|file| file.package() == "berth.v1")
            .flat_map(|file| file.message_type)
            .find(|message| message.name() == "Event")
            .expect("the API has events");
        Self {
            events: event.field.into_iter().filter(|field| field.oneof_index.is_some()).collect(),
            work_and_commands: WORK.iter().chain(COMMANDS).copied().collect(),
        }
    }

    pub fn remove_those_in(&mut self, world: &World) {
        let numbers: BTreeSet<i32> = world.events().map(field_number).collect();
        self.events.retain(|field| !numbers.contains(&field.number()));
        self.work_and_commands.retain(|name| !world.reached.contains(name));
    }

    pub fn names(&self) -> Vec<&str> {
        let events = self.events.iter().map(|field| field.name());
        events.chain(self.work_and_commands.iter().copied()).collect()
    }
}

/// The number of the event's kind in the proto's `oneof`.
fn field_number(event: &Event) -> i32 {
    let bytes = Event { kind: event.kind.clone(), ..Default::default() }.encode_to_vec();
    let key = prost::encoding::decode_key(&mut bytes.as_slice());
    key.expect("every event has a kind").0 as i32
}
