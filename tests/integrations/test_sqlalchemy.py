"""Models that cells define give the notebook's answers in a worker."""

import pytest

from tests.integrations.notebook import findings, needs, notebook
from tests.kernel import PRELUDE

pytestmark = needs("sqlalchemy")

_IMPORTS = """
import enum, gc, pickle
from sqlalchemy import *
from sqlalchemy import event
from sqlalchemy.orm import *
from sqlalchemy.ext.associationproxy import association_proxy
from sqlalchemy.ext.automap import automap_base
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.sql.expression import ColumnElement
from sqlalchemy.ext.compiler import compiles

engine = create_engine("sqlite:///shop.db")

def in_pool(function, items):
    with mp.Pool(2) as pool:
        return pool.map(function, items)
"""
_SHOP = """
class Base(DeclarativeBase):
    pass

class Size(enum.Enum):
    SMALL, LARGE = 1, 2

class Shouted(TypeDecorator):
    impl, cache_ok = String, True
    def process_bind_param(self, value, dialect):
        return value and value.upper()

tagged = Table("tagged", Base.metadata, Column("sale", ForeignKey("sales.id")), Column("tag", ForeignKey("tags.id")))

class Tag(Base):
    __tablename__ = "tags"
    id: Mapped[int] = mapped_column(primary_key=True)
    word: Mapped[str] = mapped_column(Shouted)

class Buyer(Base):
    __tablename__ = "buyers"
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    name: Mapped[str]
    notes = mapped_column(MutableDict.as_mutable(JSON), default=dict)
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "buyer"}

    @validates("name")
    def tidy(self, key, name):
        return name.strip()

class Firm(Buyer):
    __tablename__ = "firms"
    id: Mapped[int] = mapped_column(ForeignKey("buyers.id"), primary_key=True)
    staff: Mapped[int] = mapped_column(default=lambda: 7)
    __mapper_args__ = {"polymorphic_identity": "firm"}

class Sale(Base):
    __tablename__ = "sales"
    id: Mapped[int] = mapped_column(primary_key=True)
    amount: Mapped[int] = mapped_column(index=True)
    size: Mapped[Size] = mapped_column(default=Size.SMALL)
    buyer_id = mapped_column(ForeignKey("buyers.id"))
    doubled = column_property(amount * 2)
    tags: Mapped[list["Tag"]] = relationship(secondary=tagged, order_by="Tag.id")
    words = association_proxy("tags", "word", creator=lambda word: Tag(word=word))

    @hybrid_property
    def taxed(self):
        return self.amount + 1

Buyer.sales = relationship("Sale", backref="buyer", cascade="all, delete-orphan", order_by=Sale.id)

@event.listens_for(Sale, "before_insert")
def round_up(mapper, connection, sale):
    sale.amount += sale.amount % 2

@event.listens_for(Mapper, "before_update")
def stamp(mapper, connection, row):
    row.name += "!"

@event.listens_for(engine, "connect")
def add_function(connection, record):
    connection.create_function("triple", 1, lambda n: 3 * n)

def write(engine):
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        firm = Firm(name=" acme ", sales=[Sale(amount=5, words=["a", "b"]), Sale(amount=8, size=Size.LARGE)])
        session.add_all([firm, Buyer(name="shop")])
        session.commit()
        firm.notes["paid"] = True
        firm.sales.append(Sale(amount=1))
        session.commit()
        del firm.sales[-1]
        session.commit()

def read(engine):
    with Session(engine) as session:
        other = aliased(Sale)
        buyers = session.scalars(select(Buyer).options(selectinload(Buyer.sales).joinedload(Sale.tags)))
        return (
            [(type(b).__name__, b.name, dict(b.notes), getattr(b, "staff", 0), len(b.sales)) for b in buyers],
            [(s.amount, s.doubled, s.size.name, list(s.words), s.buyer.name) for s in session.query(Sale)],
            session.scalars(select(Sale.id).join(Sale.buyer).where(Sale.taxed > 7)).all(),
            session.scalars(select(Sale.id).join(other, other.amount > Sale.amount)).all(),
            session.scalars(select(Sale.id).where(Sale.words.contains("b"))).all(),
            str(select(Firm).where(Firm.sales.any(Sale.amount > 2))),
        )

def afresh(_):
    gc.collect()
    write(private := create_engine("sqlite://"))
    return read(private)
"""


@pytest.mark.parametrize("warm_start", [True, "spares"])
@pytest.mark.parametrize("is_used", [False, True], ids=["unused", "used"])
def test_models_behave_as_in_the_notebook(warm_start, is_used):
    setting = f"%config Mpnb.warm_start = {warm_start!r}"
    with notebook(setting, PRELUDE, _IMPORTS, _SHOP, "afresh(0)" * is_used or "pass") as kernel:
        found = [kernel.value("in_pool(afresh, range(3))") for _ in range(2)]
        expected = kernel.value("afresh(0)")
        assert expected[0][0] == ("Firm", "acme!!!", {"paid": True}, 7, 2)
        assert expected[1][0] == (6, 12, "SMALL", ["A", "B"], "acme!!!")
        assert found == [[expected] * 3] * 2
        assert not findings(kernel)


def test_globals_and_results_keep_their_ties():
    with notebook(PRELUDE, _IMPORTS, _SHOP, "write(engine)") as kernel:
        kernel.run("""
            large = select(Sale).where(func.triple(Sale.amount) > 20).options(joinedload(Sale.buyer))
            new_session, idle = sessionmaker(engine), Session(engine)
            Reflected = automap_base()
            Reflected.prepare(autoload_with=engine)

            def look(_):
                engine.dispose(close=False)
                with new_session() as session:
                    tags = [tag.word for tag in session.query(Reflected.classes.tags)]
                    return read(engine), tags, idle.get(Sale, 1).buyer.name, session.scalars(large).one()

            [(*found, sale)] = in_pool(look, [0])
        """)
        assert kernel.value("found == [read(engine), ['A', 'B'], 'acme!!!']")
        assert kernel.value("type(sale) is Sale, sale.amount, sale.buyer.name") == (
            True,
            8,
            "acme!!!",
        )
        assert not findings(kernel)


@pytest.mark.parametrize("warm_start", [True, "spares"])
def test_a_listener_on_a_class_follows_until_it_is_removed(warm_start):
    setting = f"%config Mpnb.warm_start = {warm_start!r}"
    with notebook(setting, PRELUDE, _IMPORTS) as kernel:
        kernel.run("""
            def keys_are_checked(_):
                with create_engine("sqlite://").connect() as connection:
                    return connection.scalar(text("pragma foreign_keys"))

            def check_keys(connection, record):
                connection.execute("pragma foreign_keys = on")
        """)
        for change, expected in ("contains", 0), ("listen", 1), ("remove", 0):
            kernel.run(f"event.{change}(Engine, 'connect', check_keys)")
            assert kernel.value("in_pool(keys_are_checked, range(4))") == [expected] * 4
        assert not findings(kernel)


def test_models_in_a_module_keep_the_listeners_of_its_import():
    with notebook(PRELUDE) as kernel:
        text = _IMPORTS.replace("mp.Pool", "__import__('multiprocessing').Pool") + _SHOP
        (kernel.folder / "shop.py").write_text(text, encoding="utf-8")
        kernel.run("import shop")
        assert kernel.value("shop.in_pool(shop.afresh, [0]) == [shop.afresh(0)]")
        assert not findings(kernel)


def test_a_session_that_holds_rows_is_refused():
    with notebook(PRELUDE, _IMPORTS, _SHOP, "write(engine)") as kernel:
        kernel.run("session = Session(engine); sale = session.get(Sale, 1); session.commit()")
        cell = kernel.finish(kernel.start("in_pool(lambda n: session.get(Sale, n).amount, [1])"))
        assert "open a session in the task" in cell.error
