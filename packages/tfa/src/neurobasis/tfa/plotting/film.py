"""An animation that is drawn once for each saved frame."""

from typing import Any

from matplotlib.animation import FuncAnimation


class Film(FuncAnimation):
    """While saving, matplotlib would also draw every frame for the screen."""

    def __init__(self, figure: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(figure, *arguments, **options)
        self._shown = figure

    def save(self, *arguments: Any, **options: Any) -> None:
        canvas = self._shown.canvas
        canvas.draw_idle = lambda *_, **__: None
        try:
            super().save(*arguments, **options)
        finally:
            del canvas.draw_idle
