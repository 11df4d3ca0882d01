//! Runs write transactions.
//!
//! PostgreSQL runs them concurrently. SQLite has one writer, which commits all queued jobs as a
//! group, so that many sessions share one sync to disk. A job that fails or panics is rolled back
//! without affecting the rest of its group, and no job's caller gets `Ok` before the commit.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use sqlx::{AnyConnection, AnyPool, Connection, Executor};
use tokio::sync::{Mutex, mpsc, oneshot};

use super::with_timeout;
use crate::store::{Error, Result};

const MAX_GROUP: usize = 256;
const MAX_QUEUED: usize = 4_096;
/// Row locks order the writes. At a stricter level, which may be the server's default, some would
/// fail.
const BEGIN_CONCURRENT: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";

/// Sends a job's value to its caller. It is called after the commit.
type Answer = Box<dyn FnOnce() + Send>;
type Job = Box<
    dyn for<'c> FnOnce(
            &'c mut AnyConnection,
        ) -> BoxFuture<'c, std::result::Result<Answer, Rollback>>
        + Send,
>;

/// Says that a job failed and must be rolled back. Its caller already has the error.
pub struct Rollback;

#[derive(Clone)]
pub enum Writer {
    Concurrent(AnyPool),
    Grouped(mpsc::Sender<(Job, oneshot::Sender<Arc<sqlx::Error>>)>),
}

impl Writer {
    /// Starts SQLite's writer. Holding `writing` blocks it.
    pub fn grouped(pool: AnyPool, writing: Arc<Mutex<()>>) -> Self {
        let (queue, mut queued) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(async move {
            let mut group = Vec::new();
            while queued.recv_many(&mut group, MAX_GROUP).await > 0 {
                let _writing = writing.lock().await;
                let (jobs, failures): (_, Vec<oneshot::Sender<_>>) = group.drain(..).unzip();
                if let Err(error) = commit(&pool, "BEGIN IMMEDIATE", jobs).await.map_err(Arc::new) {
                    for failure in failures {
                        drop(failure.send(error.clone()));
                    }
                }
            }
        });
        Self::Grouped(queue)
    }

    pub async fn write<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>> + Send + 'static,
    {
        let (reply, replied) = oneshot::channel();
        let (failure, failed) = oneshot::channel();
        let job: Job = Box::new(|connection| {
            Box::pin(async move {
                // A panic must not end SQLite's only writer task.
                let result = AssertUnwindSafe(async { job(connection).await }).catch_unwind().await;
                match result.unwrap_or_else(|_| Err(sqlx::Error::WorkerCrashed.into())) {
                    Ok(value) => Ok(Box::new(move || drop(reply.send(Ok(value)))) as Answer),
                    Err(error) => {
                        drop(reply.send(Err(error)));
                        Err(Rollback)
                    }
                }
            })
        });
        match self.clone() {
            Self::Grouped(queue) => drop(queue.send((job, failure)).await),
            Self::Concurrent(pool) => drop(tokio::spawn(async move {
                if let Err(error) = with_timeout(commit(&pool, BEGIN_CONCURRENT, vec![job])).await {
                    drop(failure.send(Arc::new(error)));
                }
            })),
        }
        match replied.await {
            Ok(result) => result,
            Err(_) => Err(failed.await.map_or(sqlx::Error::WorkerCrashed.into(), Error::Database)),
        }
    }
}

/// Commits the jobs that succeed, and rolls back each one that fails.
async fn commit(pool: &AnyPool, begin: &'static str, jobs: Vec<Job>) -> sqlx::Result<()> {
    let mut connection = pool.acquire().await?;
    let result = run(&mut connection, begin, jobs).await;
    if result.is_err() {
        // On a full disk SQLite ends the transaction without sqlx knowing, so do not reuse the
        // connection.
        connection.close_on_drop();
    }
    result
}

async fn run(
    connection: &mut AnyConnection,
    begin: &'static str,
    jobs: Vec<Job>,
) -> sqlx::Result<()> {
    let alone = jobs.len() == 1;
    let mut transaction = connection.begin_with(begin).await?;
    let mut answers = Vec::with_capacity(jobs.len());
    for job in jobs {
        if !alone {
            transaction.execute("SAVEPOINT job").await?;
        }
        match job(&mut transaction).await {
            Ok(answer) => answers.push(answer),
            Err(Rollback) if alone => return transaction.rollback().await,
            Err(Rollback) => _ = transaction.execute("ROLLBACK TO job").await?,
        }
    }
    transaction.commit().await?;
    for answer in answers {
        answer();
    }
    Ok(())
}
