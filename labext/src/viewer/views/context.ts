import { createContext } from 'preact';
import { useContext } from 'preact/hooks';
import type { ViewerState } from '../state';

export const StateContext = createContext<ViewerState | null>(null);

export const useViewer = () => useContext(StateContext)!;

export const useLabels = () => useViewer().tables.labels;
