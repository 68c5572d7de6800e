from tests.support.daemons import run_python


def test_a_signal_is_heard_while_the_main_thread_sleeps_through_it():
    done = run_python("""
import queue, signal, threading
from gpumond.daemon.signals import SignalListener

heard = queue.SimpleQueue()
listener = SignalListener([signal.SIGINT, signal.SIGTERM], heard.put)
signal.signal(signal.SIGUSR1, lambda *_: None)
numbers = signal.SIGUSR1, signal.SIGTERM, signal.SIGINT
threading.Timer(0.1, lambda: [signal.raise_signal(number) for number in numbers]).start()
print(heard.get(), heard.get())
listener.close()
print(signal.getsignal(signal.SIGINT) is signal.default_int_handler, signal.set_wakeup_fd(-1))
""")
    assert (done.stdout, done.stderr) == ("15 2\nTrue -1\n", "")
