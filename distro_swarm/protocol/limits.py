"""Format versions and size limits. Changing a version needs a migration and a new sample in the tests."""

WIRE_VERSION = 1  # the hello and the framing of a link
HOME_VERSION = 2  # a home folder's layout and its log database; 2 moved payloads into files

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

CHUNK_BYTES = 256 * KIB  # a fifth of a second on a 10 Mbit/s uplink, so gossip never queues long behind one
PIECE_BYTES = 64 * KIB
MAX_RECORD_BYTES = 8 * MIB
MAX_FRAME_BYTES = MAX_RECORD_BYTES + KIB
MAX_UNASKED_BYTES = 512 * KIB  # a frame, unless a checkpoint or a blob index may be in it
MAX_HELLO_BYTES = 8 * KIB
MAX_BLOB_BYTES = 60 * GIB  # the most whose chunk hashes fit one record
MAX_PAYLOAD_BYTES = 256 * MIB
MAX_PIECES = MAX_PAYLOAD_BYTES // PIECE_BYTES
MAX_LIST_LENGTH = 65_536

MAX_ROUNDS = 10**9
MAX_STALENESS = 32  # with the limits below, the most that fits a checkpoint record
MAX_CREDITED = 16_384
MAX_INVITATIONS = 4_096
MAX_BARRED = 8_192
MAX_FINDINGS = 4_096
MAX_UPDATES_PER_SEAL = 4_096
MAX_IDS_PER_MESSAGE = 1_024
MAX_SEALS_PER_MESSAGE = 64
MAX_CONTACTS_PER_MESSAGE = 32
MAX_STATUSES_PER_MESSAGE = 64
MAX_ORDERS_PER_MESSAGE = 128
MAX_ORDERS_PER_UPDATE = 32
MAX_FINDINGS_PER_UPDATE = 8
MAX_ASSETS = 16
MAX_STAGES = 16
MAX_BUFFER_BYTES = 384 * KIB
MAX_RECEIPT_SAMPLES = 1_024  # in one update
MAX_MEMBERS = 1_024  # of a run that admits by work
MAX_APPROVALS = 2_048
MAX_PASS_BYTES = 256 * MIB
MAX_SOURCES = 16
MAX_PARTS = 4  # of one source at a time
MAX_LEASES = 4_096
MAX_SPANS = 8_192  # in all leases
MAX_SPANS_PER_UPDATE = 128
MAX_SAMPLE_BYTES = 400
MAX_URL_CHARS = 1_000
MAX_CONTACTS = 2_048
MAX_PENDING_UPDATES = 16_384
MAX_ARRIVING_BYTES = 2 * GIB  # of payloads that are being fetched, though room for 256 is always kept
MAX_QUEUED_REPLIES = 16  # the larger ones: seals, offers, contacts and statuses
MAX_QUEUED_ITEMS = 8_192  # on one link, in each direction
MAX_STREAMED_PARTS = 32_768  # that wait on one link; beyond that the subscriber must ask for the oldest
MAX_ADDRESSES = 12
MAX_ADDRESS_CHARS = 400
MAX_NAME_CHARS = 64
