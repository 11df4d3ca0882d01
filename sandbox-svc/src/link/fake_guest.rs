//! An in-memory guest for tests, which completes the handshake and then does as a test says.

use std::time::Duration;

use berth_wire::message::{Boot, Call, Request};
use berth_wire::{Connection, Sender, Stream, greeting};
use tokio::io::{BufReader, DuplexStream, WriteHalf, duplex, split};
use tokio::sync::oneshot;
use tokio_util::io::ReaderStream;

use super::{Link, LinkError, Settings};

/// A timeout that no test reaches.
pub const LONG_TIMEOUT: Duration = super::CONTROL_TIMEOUT;

type RawOutput = WriteHalf<DuplexStream>;

pub async fn connect(pipe: DuplexStream, timeout: Duration) -> Result<Link, LinkError> {
    let (output, input) = split(pipe);
    Link::connect_with_timeout(ReaderStream::new(output), input, Settings::default(), timeout).await
}

/// Starts a guest that answers control calls properly and passes every other call to `answer`.
/// Awaiting the returned future stops the guest and yields its output, for writing raw bytes.
pub async fn start<F: Future<Output = ()> + Send + 'static>(
    timeout: Duration,
    answer: fn(Sender) -> F,
) -> (Link, impl Future<Output = RawOutput>) {
    let (ours, theirs) = duplex(64 << 10);
    let (stop, stopped) = oneshot::channel::<()>();
    let accept = move |mut stream: Stream| {
        tokio::spawn(async move {
            match stream.receiver.receive::<Request>().await.unwrap().call.unwrap() {
                Call::Configure(_) | Call::Ping(()) | Call::Cancel(_) => {
                    stream
                        .sender
                        .send(&Boot {
                            id: "boot".into(),
                            takes_secrets: true,
                            takes_cwd: true,
                            takes_tty: true,
                            layout: None,
                        })
                        .await
                        .unwrap();
                }
                _ => answer(stream.sender).await,
            }
        });
    };
    let serving = tokio::spawn(async move {
        let (input, mut output) = split(theirs);
        let mut input = BufReader::new(input);
        let connection = Connection::new();
        greeting::answer(&mut input, &mut output, greeting::VERSION).await.unwrap();
        tokio::select! {
            _ = connection.run(&mut input, &mut output, Some(accept)) => {}
            Ok(()) = stopped => {}
        }
        output
    });
    let take_over = async {
        stop.send(()).unwrap();
        serving.await.unwrap()
    };
    (connect(ours, timeout).await.unwrap(), take_over)
}

pub async fn never_answer(sender: Sender) {
    sender.abandoned().await;
}

pub async fn repeat_forever(sender: Sender, message: impl prost::Message) {
    while sender.send(&message).await.is_ok() {}
}
