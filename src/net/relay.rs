//! Copies bytes both ways between two streams, passing on a half-close.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite};

use super::buffer::Buffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Backend,
}

/// When a relay is over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    BothEnd,
    BackendEnds,
}

/// An error names the side that failed. `saw` is told of every read.
pub async fn relay(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    backend: &mut (impl AsyncRead + AsyncWrite + Unpin),
    until: Until,
    mut saw: impl FnMut(Side, usize),
) -> Result<(), Side> {
    let mut up = Direction::new(Side::Client, Side::Backend);
    let mut down = Direction::new(Side::Backend, Side::Client);
    poll_fn(|cx| {
        // Down first, so that a backend's last words arrive even if writing to it then fails.
        let down = down.poll(cx, backend, client, &mut saw)?;
        if until == Until::BackendEnds && down.is_ready() {
            return down.map(Ok);
        }
        ready!(up.poll(cx, client, backend, &mut saw))?;
        down.map(Ok)
    })
    .await
}

struct Direction {
    source: Side,
    target: Side,
    buffer: Buffer,
    phase: Phase,
}

#[derive(Clone, Copy)]
enum Phase {
    Reading,
    Writing,
    Closing,
    Closed,
}

impl Direction {
    fn new(source: Side, target: Side) -> Self {
        Self {
            source,
            target,
            buffer: Buffer::default(),
            phase: Phase::Reading,
        }
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
        saw: &mut impl FnMut(Side, usize),
    ) -> Poll<Result<(), Side>> {
        let target = self.target;
        loop {
            self.phase = match self.phase {
                Phase::Reading => match ready!(self.buffer.poll_fill(cx, from)) {
                    Ok(0) => Phase::Closing,
                    Ok(count) => {
                        saw(self.source, count);
                        Phase::Writing
                    }
                    // Many TLS peers close without saying so first.
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Phase::Closing,
                    Err(_) => return Poll::Ready(Err(self.source)),
                },
                Phase::Writing => {
                    ready!(self.buffer.poll_drain(cx, to)).map_err(|_| target)?;
                    ready!(Pin::new(&mut *to).poll_flush(cx)).map_err(|_| target)?;
                    Phase::Reading
                }
                Phase::Closing => {
                    ready!(Pin::new(&mut *to).poll_shutdown(cx)).map_err(|_| target)?;
                    Phase::Closed
                }
                Phase::Closed => return Poll::Ready(Ok(())),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn an_answer_still_arrives_after_the_client_has_half_closed() {
        let ((mut client, mut near), (mut far, mut backend)) = (duplex(7), duplex(5));
        let question: Vec<u8> = (0..=255).collect();
        let ask = async {
            client.write_all(&question).await?;
            client.shutdown().await?;
            let mut answer = Vec::new();
            client.read_to_end(&mut answer).await.map(|_| answer)
        };
        let echo = async {
            let mut heard = Vec::new();
            backend.read_to_end(&mut heard).await?;
            backend.write_all(&heard).await?;
            backend.shutdown().await
        };
        let (answer, echoed, relayed) = tokio::join!(
            ask,
            echo,
            relay(&mut near, &mut far, Until::BothEnd, |_, _| {})
        );
        echoed.unwrap();
        assert_eq!((answer.unwrap(), relayed), (question, Ok(())));
    }
}
